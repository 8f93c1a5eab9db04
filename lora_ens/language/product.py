"""The product with a frozen weight, by whichever of torch's libraries suits its shape."""

import torch
import torch.nn.functional as F
from torch import Tensor

# A decoding step has few rows. There oneDNN beats the default BLAS, which repacks the weight at each call.
FEW_ROWS = 128
# oneDNN keeps most of a megabyte for each shape that it has met, so it is shown few shapes.
ROW_MULTIPLE = 8


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[rows, in] and [out, in] -> [rows, out]."""
    plain = x.requires_grad or x.device.type != "cpu" or torch.is_autocast_enabled("cpu")
    if plain or len(x) > FEW_ROWS or not torch.backends.mkldnn.is_available():
        return F.linear(x, weight, bias)
    rows = len(x)
    padded = F.pad(x, (0, 0, 0, -rows % ROW_MULTIPLE)) if rows > ROW_MULTIPLE else x
    return F.linear(padded.to_mkldnn(), weight, bias).to_dense()[:rows]
