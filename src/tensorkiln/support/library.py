"""Loading a shared library from its bytes."""

import ctypes
import itertools
import os
import tempfile

_load_numbers = itertools.count()


def load_library(code: bytes) -> ctypes.CDLL:
    """Load a private copy of a library, on Linux touching no disk. It stays until `unload_library`."""
    if not hasattr(os, "memfd_create"):
        with tempfile.NamedTemporaryFile(prefix=f"tensorkiln-{next(_load_numbers)}-") as named:
            named.write(code)
            named.flush()
            return ctypes.CDLL(named.name)
    with open(os.memfd_create("tensorkiln"), "wb") as file:
        file.write(code)
        file.flush()
        # dlopen returns the old library for a path that it has seen, and descriptor numbers recur.
        # So each load spells the path in a way of its own: its number in binary, with "/" and "./" for digits.
        spelling = f"{next(_load_numbers):b}".replace("0", "/").replace("1", "./")
        return ctypes.CDLL(f"/proc/self/fd/{spelling}{file.fileno()}")


def unload_library(library: ctypes.CDLL) -> None:
    """None of its functions may be running, or be called again."""
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))
