"""The C files of the runtime, made ready to compile for one model."""

import re
from pathlib import Path

_FOLDER = Path(__file__).parent / "c"
_LOCAL_INCLUDE = re.compile(r'^#include "(?!NAME)(.+)"\n', re.MULTILINE)


def c_source(file: str, name: str) -> str:
    """A runtime file with `name` for its NAME placeholders, and with the runtime files that it includes pasted in."""
    pasted: set[str] = set()

    def paste(file: str) -> str:
        if file in pasted:
            return ""
        pasted.add(file)
        text = (_FOLDER / file).read_text().replace("#pragma once\n", "")
        return _LOCAL_INCLUDE.sub(lambda include: paste(include[1]), text)

    return paste(file).replace("NAME", name)
