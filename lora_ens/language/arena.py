"""One block of memory that the caches of batch after batch are cut from.

Left to the allocator, caches of ever different sizes fragment the heap to about twice their total.
"""

import math

from torch import Tensor


class Arena:
    def __init__(self, numbers: int) -> None:
        self.numbers = numbers
        self._block: Tensor | None = None
        self._used = 0

    def reset(self) -> None:
        """Take back everything that was handed out."""
        self._used = 0

    def zeros(self, like: Tensor, *shape: int) -> Tensor:
        if self._block is None:
            self._block = like.new_empty(self.numbers)
        start, end = self._used, self._used + math.prod(shape)
        if end > self.numbers:
            return like.new_zeros(shape)
        self._used = end
        return self._block[start:end].view(shape).zero_()
