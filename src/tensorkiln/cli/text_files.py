"""The text files that users type."""

from pathlib import Path

from tensorkiln.core.errors import InputError


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte order mark. Any kind of line ending becomes a newline."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        raise InputError(
            f"{path} is not UTF-8 text: line {line} has the byte {byte:#04x}. Save it with the encoding UTF-8"
        ) from error
    if "\0" in text:
        raise InputError(
            f"{path} is not UTF-8 text: it has zero bytes, as UTF-16 does. Save it with the encoding UTF-8"
        )
    return text


def read_labels(path: Path) -> list[str]:
    """One on each line. `splitlines` would also cut at characters that a name may have."""
    if not (text := read_text(path).rstrip()):
        raise InputError(f"{path} has no labels")
    return [line.strip() or line for line in text.split("\n")]
