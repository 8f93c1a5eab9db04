"""The product with a frozen weight, by whichever of torch's libraries suits its shape."""

import torch
import torch.nn.functional as F
from torch import Tensor

# A decoding step has few rows. There oneDNN beats the default BLAS, which repacks the weight at each call.
FEW_ROWS = 128


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[rows, in] and [out, in] -> [rows, out]."""
    plain = x.requires_grad or x.device.type != "cpu" or torch.is_autocast_enabled("cpu")
    if plain or len(x) > FEW_ROWS or not torch.backends.mkldnn.is_available():
        return F.linear(x, weight, bias)
    return F.linear(x.to_mkldnn(), weight, bias).to_dense()
