"""What a bundle's bytes depend on, apart from the model and its options. Finding it out imports no compiler."""

import hashlib
import os
import platform
from functools import cache

import tensorkiln
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.target import host
from tensorkiln.toolchain import cc


@cache
def compiler_identity() -> str:
    """The release, and a hash of its files, which tells one checkout from another."""
    package, digest = os.path.dirname(tensorkiln.__file__), hashlib.sha256(cc.identity().encode())
    # With plain strings this takes a third of the time that it does with pathlib, and each session waits for it.
    for folder, _, names in sorted(os.walk(package)):
        for name in sorted(names) if not folder.endswith("__pycache__") else ():
            if "." in name and not name.startswith(".") and not name.endswith(".pyc"):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    place = folder.removeprefix(package).replace(os.sep, "/")
                    digest.update(f"{place}/{name}\0".encode() + file.readall())
    return f"{tensorkiln.__version__}+{digest.hexdigest()[:16]}"


@cache
def host_identity() -> str | None:
    """Equal on two machines if the target `host` means the same on both. None where there is no such target."""
    try:
        return repr((host(), platform.libc_ver()))
    except UnsupportedError:
        return None
