import pytest
from tiny import use_paging

from lora_ens.engine import forward_context
from lora_ens.engine.attention import chunked, cpu, sparse


@pytest.fixture(params=["paths, by span", "blocks, padded", "paged", "long", "paged, long"])
def each_path(request, backbone, monkeypatch):
    """A CPU's ways of attention and of adapter matmuls, and the ways that a GPU takes."""
    monkeypatch.setattr(cpu, "PATH_COST", 0 if request.param.startswith("paths") else 10**6)
    monkeypatch.setattr(sparse, "QUERIES_AT_A_TIME", 20)
    monkeypatch.setattr(forward_context, "PADDED_UP_TO", 0 if request.param.startswith("paths") else 10**6)
    monkeypatch.setattr(forward_context.Segments, "masked", "paged" in request.param)
    use_paging(backbone, "paged" in request.param, monkeypatch)
    monkeypatch.setattr(chunked, "MAX_MASK_CELLS", 0 if "long" in request.param else 10**9)
    monkeypatch.setattr(chunked, "QUERIES_AT_A_TIME", 7)
