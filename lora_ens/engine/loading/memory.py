"""Giving memory back to the system, where Linux would keep it resident."""

import ctypes
import mmap
import sys

import psutil
from torch import Tensor


def discard(weight: Tensor) -> None:
    """Of a weight that has been copied; its values are lost.

    Transformers maps the model's file, and the pages that were read stay resident while any part is in use.
    """
    start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and weight.device.type == "cpu" and weight.is_contiguous() and size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """glibc keeps the holes that passing tensors leave."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


class Trimmer:
    """A trim has its price, as the pages come back one fault at a time. So it waits until it is worth it."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._floor = self._process.memory_info().rss

    def allow(self, growth: float, held: int) -> None:
        """Trim if the process has grown by more bytes than that, those `held` apart."""
        if self._process.memory_info().rss - held > self._floor + growth:
            trim_heap()
            self._floor = max(self._floor, self._process.memory_info().rss - held)
