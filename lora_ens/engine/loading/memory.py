"""Copying weights without holding them twice."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

MOVED_ROWS = 4096
CAN_DISCARD = sys.platform == "linux"


def discard(weight: Tensor) -> None:
    """Give back the pages of a weight that has been copied. Linux keeps them while any part is in use."""
    start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if CAN_DISCARD and weight.device.type == "cpu" and weight.is_contiguous() and size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Give back the pages of small tensors that were freed, which glibc would keep."""
    if CAN_DISCARD and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def move(weight: Tensor, device: torch.device) -> Tensor:
    """A copy in float32."""
    target = torch.empty_like(weight, dtype=torch.float32, device=device)
    for source, piece in zip(weight.split(MOVED_ROWS), target.split(MOVED_ROWS)):
        piece.copy_(source)
        discard(source)
    return target
