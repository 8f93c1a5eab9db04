"""Giving back the memory of a weight that has been copied, so that loading never holds the model twice.

Transformers maps the model's file, and the pages that were read stay resident while any part is in use.
"""

import ctypes
import mmap
import sys

from torch import Tensor


def discard(weight: Tensor) -> None:
    """Its values are lost."""
    start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and weight.device.type == "cpu" and weight.is_contiguous() and size > 0:
        libc = ctypes.CDLL(None)
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
        if hasattr(libc, "malloc_trim"):  # glibc keeps the holes that the copy's temporaries left
            libc.malloc_trim(0)
