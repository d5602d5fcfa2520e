"""Putting users' text into C source. Whatever it holds, the result is printable ASCII and means only itself."""

import string
from pathlib import Path

from tensorkiln.core.target import Target

_PLAIN = frozenset(string.ascii_letters + string.digits + " !#$%&'()+,-./:;<=>@[]^_`{|}~")
"""Without the quote and the backslash, the `?` of trigraphs, and the `*` that could open or close a comment."""
_LONGEST_LITERAL = 4095
"""C11 promises no more."""


def c_string(text: str) -> str:
    """A string in UTF-8."""
    # Octal escapes end after three digits; hexadecimal ones would swallow the next character.
    encoded = text.encode(errors="backslashreplace")
    if len(encoded) > _LONGEST_LITERAL:
        return "(const char[]){" + "".join(f"'\\{byte:o}', " for byte in encoded) + "0}"
    return '"' + "".join(chr(byte) if chr(byte) in _PLAIN else f"\\{byte:03o}" for byte in encoded) + '"'


def c_comment_text(text: str) -> str:
    """Text for one line of a `/* */` comment."""
    escaped = text.encode("unicode_escape").decode("ascii")
    return escaped.replace("*/", "*\\/").replace("/*", "/\\*").replace("??", "?\\?").replace("??", "?\\?")


def device_prelude(device: str) -> str:
    """What goes above the kernels to make them OpenCL C or CUDA."""
    names = (device, "ieee", "device") if device == "opencl" else (device, "device")
    return "".join((Path(__file__).parent / f"gpu/prelude_{name}.h").read_text() for name in names)


def cuda_module(prelude: str, kernel: str) -> str:
    """Only a kernel that calls CUTLASS gets its headers, which take seconds to read."""
    library = (Path(__file__).parent / "gpu/prelude_cutlass.h").read_text() if "TK_CUTLASS_" in kernel else ""
    return f"{library}{prelude}\n{kernel}"


def prelude(target: Target | None = None) -> str:
    """What goes above the kernels in each C file, by default for a 64-bit CPU with vectors."""
    names = ["prelude"]
    if target and target.is_scalar:
        names = ["scalar", "indices", *["cortex_m"] * ("dsp" in target.features)]
    elif target and target.architecture == "armv7":
        names.append("indices")
    return "".join((Path(__file__).parent / f"cpu/{name}.h").read_text() for name in names)
