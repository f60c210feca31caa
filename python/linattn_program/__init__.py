"""Starts the `linattn` command, which lies in the native module of the package `linattn`.

It stands outside that package because importing it imports NumPy, which takes time and starts threads.
"""

import os
import signal
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec


def main() -> int:
    # Python's own handler would wait for the program to return. A signal that was ignored stays so.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # As a Rust program does when it starts, so that no file takes the place of a closed standard stream.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)

    package = find_spec("linattn")
    spec = package and PathFinder.find_spec("linattn._linattn", package.submodule_search_locations)
    if not spec or not spec.loader:
        sys.exit("error: linattn's native module is missing; install the package again")
    native = module_from_spec(spec)
    spec.loader.exec_module(native)
    return int(native.run_program(["linattn", *sys.argv[1:]]))
