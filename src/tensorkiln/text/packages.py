"""The packages of the extra `text`, each of which is imported only when something needs it."""

import importlib
from typing import Any

from tensorkiln.core.errors import UnsupportedError


def require(package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UnsupportedError(f"{purpose} needs {error.name or package}: pip install 'tensorkiln[text]'") from error


def gist(error: Exception) -> str:
    """The first line. These packages' errors share no base, and many go on for paragraphs."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
