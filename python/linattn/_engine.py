"""Where the arithmetic runs. These settings hold for the whole process, and a forked child inherits them."""

import operator
import os
import sys

from . import _linattn


def count(name: str, value: int, most: int = sys.maxsize) -> int:
    """`value`, if the native module's unsigned integers can hold it."""
    if not 0 <= operator.index(value) <= most:
        raise ValueError(f"{name} is {value}, which is {'negative' if value < 0 else 'too large'}")
    return value


def set_num_threads(threads: int) -> None:
    """Sets how many threads a call may use. With 1, all work stays on the calling thread.

    The default is RAYON_NUM_THREADS if that is set, or else the number of CPUs that the process may use.
    Results do not depend on it.
    """
    _linattn.set_num_threads(count("the thread count", threads))


def get_num_threads() -> int:
    """How many threads a call may use."""
    return _linattn.get_num_threads()


def set_backend(name: str) -> None:
    """Forces one of `backends()`. The default is LINATTN_BACKEND if that is set, or else the fastest."""
    _linattn.set_backend(name)


def backend() -> str:
    """The instruction set in use: "avx512", "avx2", "neon", "portable" or "scalar"."""
    return _linattn.backend()


def backends() -> list[str]:
    """The back ends that this CPU has, fastest first."""
    return _linattn.backends()


def set_tuning(path: str | os.PathLike[str] | None) -> None:
    """Uses a file that `linattn tune` wrote on this machine or, with None, the defaults again."""
    _linattn.set_tuning(path)
