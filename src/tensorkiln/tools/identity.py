"""What a bundle's bytes depend on, apart from the model and its options. Finding it out imports no compiler."""

import hashlib
import platform
from functools import cache
from pathlib import Path

import tensorkiln
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.target import host
from tensorkiln.toolchain import cc


@cache
def compiler_identity() -> str:
    """The release, and a hash of its files, which tells one checkout from another."""
    package, digest = Path(tensorkiln.__file__).parent, hashlib.sha256(cc.identity().encode())
    for file in sorted(package.rglob("*")):
        if file.suffix not in ("", ".pyc") and file.parent.name != "__pycache__" and not file.name.startswith("."):
            digest.update(f"{file.relative_to(package).as_posix()}\0".encode() + file.read_bytes())
    return f"{tensorkiln.__version__}+{digest.hexdigest()[:16]}"


@cache
def host_identity() -> str | None:
    """Equal on two machines if the target `host` means the same on both. None where there is no such target."""
    try:
        return repr((host(), platform.libc_ver()))
    except UnsupportedError:
        return None
