"""Keeps PyTorch's threads off the cores while ours work.

After each operator, OpenMP's threads spin for some milliseconds in case another follows: as long as a whole call of
ours. No setting changes that once PyTorch is loaded. So they are given a parallel region in which they wait on a
semaphore, asleep. This is done only on Linux, where PyTorch has GNU's runtime.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .._engine import get_num_threads

#: With fewer values in v, a call stays on the calling thread or is too short to repay waking the sleepers.
MIN_VALUES = 1 << 16

# A library's handle also finds the symbols of what it links: here the C library, and PyTorch's own OpenMP.
_library = ctypes.CDLL(torch._C.__file__) if sys.platform == "linux" and torch.backends.openmp.is_available() else None


@contextmanager
def parked_threads(values: int) -> Iterator[None]:
    """A scope for a call on so many `values`. PyTorch's operators have only one thread inside it."""
    threads = torch.get_num_threads()
    if _library is None or values < MIN_VALUES or threads == 1 or get_num_threads() == 1:
        yield
        return
    semaphore = (ctypes.c_uint64 * 16)()  # Room for any C library's sem_t.
    _library.sem_init(semaphore, 0, 0)
    # Unlike GOMP_parallel, this older entry point returns to the caller while the others run the function.
    _library.GOMP_parallel_start(_library.sem_wait, semaphore, threads)
    try:
        yield
    finally:
        for _ in range(threads - 1):
            _library.sem_post(semaphore)
        _library.GOMP_parallel_end()
