"""Putting users' text into C source. Whatever it holds, the result is printable ASCII and means only itself."""

import string
from pathlib import Path

_PLAIN = frozenset(string.ascii_letters + string.digits + " !#$%&'()+,-./:;<=>@[]^_`{|}~")
"""Without the quote and the backslash, the `?` of trigraphs, and the `*` that could open or close a comment."""


def c_string(text: str) -> str:
    """A string literal in UTF-8."""
    # Octal escapes end after three digits; hexadecimal ones would swallow the next character.
    encoded = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if chr(byte) in _PLAIN else f"\\{byte:03o}" for byte in encoded) + '"'


def c_comment_text(text: str) -> str:
    """Text for one line of a `/* */` comment."""
    escaped = text.encode("unicode_escape").decode("ascii")
    return escaped.replace("*/", "*\\/").replace("/*", "/\\*").replace("??", "?\\?").replace("??", "?\\?")


def device_prelude(device: str) -> str:
    """What goes above the kernels to make them OpenCL C or CUDA."""
    names = (device, "ieee", "device") if device == "opencl" else (device, "device")
    return "".join((Path(__file__).parent / f"gpu/prelude_{name}.h").read_text() for name in names)


def prelude() -> str:
    """What goes above the kernels in each C file."""
    return (Path(__file__).parent / "cpu/prelude.h").read_text()
