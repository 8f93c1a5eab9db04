"""Matmul in int8 (W8A8). A weight has a scale for each output, and each token has a range of its own."""

from functools import cache, cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ens.engine.matmul import TYPICAL_ROWS, uses_onednn

TINY = 1e-20
ROWS_AT_ONCE = 4096  # of a head, so that there is no second copy of it in float32


def quantise_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[out, in] -> codes in int8, and a step for each output.

    Without VNNI, x86 adds two neighbouring products in 16 bits. They cannot overflow while the two codes
    sum to 128 or less, so every CPU gets the same sums.
    """
    pairs = F.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(dim=2)
    steps = torch.maximum(weight.abs().amax(dim=1), pairs.abs().amax(dim=1)).clamp(min=TINY) / 127
    return (weight / steps[:, None]).round_().to(torch.int8).contiguous(), steps


def quantise_tokens(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[tokens, in] -> codes in uint8, with each token's low end and step."""
    low = x.amin(dim=1, keepdim=True)
    step = (x.amax(dim=1, keepdim=True) - low).div_(255).clamp_(min=TINY)
    return (x - low).div_(step).add_(0.5).to(torch.uint8), low, step


def _packed(codes: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(codes, [TYPICAL_ROWS, codes.shape[1]])


def _onednn(x: Tensor, packed: Tensor, steps: Tensor, zeros: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_pointwise(
        x, 1.0, 0, packed, steps, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


@cache
def _onednn_is_exact() -> bool:
    codes = torch.tensor([[127, 1, -64, -64] * 16] * 16, dtype=torch.int8, device="cpu")
    x, ones = codes.new_full((2, 64), 255, dtype=torch.uint8), codes.new_ones(16, dtype=torch.float32)
    try:
        return not _onednn(x, _packed(codes), ones, 0 * ones.long()).any()
    except (AttributeError, RuntimeError, TypeError):
        return False


def has_int8_matmul(device: torch.device) -> bool:
    return uses_onednn(device) and _onednn_is_exact()


class Int8Weight:
    """With no int8 matmul, the same codes are multiplied as floats, which is no faster than fp32."""

    def __init__(self, weight: Tensor) -> None:
        self.shape = weight.shape
        codes, self.steps, self.sums = map(torch.cat, zip(*map(self._quantised, weight.split(ROWS_AT_ONCE))))
        self.zeros = torch.zeros_like(self.steps, dtype=torch.long)
        self.codes = _packed(codes) if has_int8_matmul(weight.device) else codes

    def product(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        codes, low, step = quantise_tokens(x.float())
        y = self._of_codes(codes).mul_(step).addcmul_(low, self.sums)
        return y if bias is None else y.add_(bias)

    def transposed_product(self, gradient: Tensor) -> Tensor:
        return self._transposed.product(gradient)

    def _quantised(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        codes, steps = quantise_weight(rows.float())
        return codes, steps, codes.sum(dim=1, dtype=torch.float32) * steps

    def _of_codes(self, x: Tensor) -> Tensor:
        if has_int8_matmul(x.device):
            return _onednn(x, self.codes, self.steps, self.zeros)
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.float(), self.codes.float()).mul_(self.steps)

    @cached_property
    def _transposed(self) -> "Int8Weight":
        """A second copy, which only training needs."""
        return Int8Weight(
            self._of_codes(torch.eye(self.shape[1], dtype=torch.uint8, device=self.steps.device))
        )


class Int8Head(Int8Weight):
    """The final states have a few huge features, which meet columns that hardly vary between words.

    So each column is centred and brought to one size, and the states take up the difference.
    """

    def __init__(self, weight: Tensor) -> None:
        self.spread, self.mean = torch.std_mean(weight, dim=0, correction=0)
        self.spread.clamp_(min=TINY)
        super().__init__(weight)

    def product(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return super().product(x * self.spread, bias).add_(torch.linalg.vecdot(x, self.mean)[:, None])

    def _quantised(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return super()._quantised((rows - self.mean) / self.spread)
