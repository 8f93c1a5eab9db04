"""What the speed benchmark times. Each function runs in a fresh process, so its peak memory is its own."""

import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from timeit import repeat
from typing import TYPE_CHECKING, NamedTuple

from benchmarks import manifest_of
from benchmarks.speed import llama_cpp
from benchmarks.speed.workloads import AS_THE_PEERS, Workload
from lora_ens.data import Example
from lora_ens.settings import TrainSettings

if TYPE_CHECKING:
    from lora_ens import LoraEnsemble, Prediction


ONE_EPOCH = TrainSettings(epochs=1)
MOST_TIMED = 125  # examples
WARM_UP = [Example("1", context="2")]  # pages the weights in


class Timing(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory, loading included
    answer_tokens: float | None = None  # mean over the answers written
    operations: float | None = None  # in the matmuls that the job needs


def _timed[T](work: Callable[[], T]) -> tuple[T, float, float]:
    began = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return result, seconds, peak / 1e6


def _mean(lengths: list[int]) -> float | None:
    return sum(lengths) / len(lengths) if lengths else None


def perform(ensemble: "LoraEnsemble", work: Workload) -> list[list["Prediction"]]:
    if work.training:
        ensemble.fit(work.calls[0], epochs=1, **AS_THE_PEERS)
        return []
    return [ensemble.predict(call, max_new_tokens=work.max_new_tokens) for call in work.calls]


def ours(folder: Path, work: Workload) -> Timing:
    from benchmarks.speed import operations
    from lora_ens import LoraEnsemble

    ensemble = LoraEnsemble.from_pretrained(folder)
    ensemble.predict(WARM_UP, max_new_tokens=1)
    results, seconds, peak = _timed(partial(perform, ensemble, work))
    if work.training:
        return Timing(seconds, peak, None, operations.of_training(ensemble, folder, work.calls[0]))
    lengths = [len(draft.tokens) for result in results for p in result for draft in p.drafts]
    needed = sum(operations.of_answering(ensemble, folder, *pair) for pair in zip(work.calls, results))
    return Timing(seconds, peak, _mean(lengths), needed)


def peft(way: str, folder: Path, work: Workload, tuned: bool, batch_size: int) -> Timing:
    """`way` names a class of `peft_peers`. A member's share of the job is timed, and scaled to the whole."""
    if "peft" not in sys.modules:  # PEFT would load bitsandbytes if it found it, and be charged its memory
        sys.modules["bitsandbytes"] = None  # type: ignore[assignment]
    from benchmarks.speed import peft_peers, tuning

    peer = getattr(peft_peers, way)(folder)
    if tuned:
        tuning.tune(peer.model, manifest_of(folder)["precision"], work.training)
    peer.answer(WARM_UP, 1, 1)
    if work.training:  # ours pays once for the transposed weights, so each turn of the loop must not
        peer.logprobs(peer.encoder.prompts(WARM_UP), [(0,)]).sum().backward()
    peer.shared_seconds, mixed = 0.0, isinstance(peer, peft_peers.MixedBatches)
    # Only peers that share nothing between examples get a sample of them.
    stride = len(peer.names) if mixed else 1 if work.has_contexts else -(-work.size // MOST_TIMED)
    calls = [call[::stride] for call in work.calls]
    times = work.size / sum(map(len, calls)) * (1 if mixed else len(peer.names))

    def job() -> list[int]:
        if work.training:
            peer.fit(calls[0], ONE_EPOCH)
            return []
        return [len(own) for call in calls for own in peer.answer(call, batch_size, work.max_new_tokens)]

    lengths, seconds, peak = _timed(job)
    return Timing(peer.shared_seconds + times * (seconds - peer.shared_seconds), peak, _mean(lengths))


def llama(folder: Path, work: Workload, batch_sizes: list[int], answer_tokens: float) -> Timing:
    """On prompts of the workload's mean length, and answers as long as ours."""
    import torch

    from benchmarks.speed.peft_loop import encoder_of

    if not (model := folder / "model.gguf").exists():
        llama_cpp.write_model(work.backbone, model)
    prompts = encoder_of(folder / "default").prompts([own for call in work.calls for own in call])
    lengths = round(fmean(own.length for own in prompts)), max(1, round(answer_tokens - 1))
    sizes = sorted({min(size, len(work.calls[0])) for size in batch_sizes})
    return Timing(work.size * llama_cpp.seconds_a_prompt(model, *lengths, sizes, torch.get_num_threads()), 0)


def matmul_rates() -> list[float]:
    """Operations a second in float32: of the library that we use, and of torch's default."""
    import torch

    from accelerate import Accelerator

    device = Accelerator().device
    side = 1024 if device.type == "cpu" else 4096
    plain = torch.rand(side, side, device=device)

    def multiply(x: torch.Tensor) -> None:
        torch.nn.functional.linear(x, x)
        plain[0, 0].item()  # waits for a GPU

    ours = plain.to_mkldnn() if device.type == "cpu" and torch.backends.mkldnn.is_available() else plain
    return [2 * side**3 / min(repeat(partial(multiply, x), number=1, repeat=50)) for x in (ours, plain)]
