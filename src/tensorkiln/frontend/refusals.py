"""Collects what an importer refuses, so that one error lists all that a model lacks.

A node that is refused leaves its results unknown, and the importer goes on. The nodes after it can still have their
operators and attributes checked.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum

from tensorkiln.core.errors import ModelError, SymbolicSizeError, UnsupportedError
from tensorkiln.frontend.inputs import quoted

_ITEM = "\n  "


class Unknown(Enum):
    """Stands for the result of a node that was refused."""

    REFUSED = "refused"


class Refused(Exception):
    """Raised on reading a value whose refusal has been recorded already."""


class Refusals:
    def __init__(self) -> None:
        self._names: dict[tuple[str, str], dict[str, None]] = {}
        """Of what was refused, by its kind and the reason."""
        self._are_all_of_sizes = True

    def __bool__(self) -> bool:
        return bool(self._names)

    def add(self, kind: str, name: str, reason: UnsupportedError) -> None:
        """`kind` is an operator's name, or a word such as "input"."""
        self._names.setdefault((kind, str(reason)), {})[name] = None
        self._are_all_of_sizes &= isinstance(reason, SymbolicSizeError)

    @contextmanager
    def blaming(self, kind: str, name: str, malformed: type[ModelError] | None = None) -> Iterator[None]:
        """Record a refusal and go on, or say where a fault in the model lies.

        In a file that nothing has checked, a rank or a list length that the format forbids shows as one of Python's
        own errors. Its importer names the error that these become, in `malformed`.
        """
        try:
            yield
        except Refused:
            pass
        except UnsupportedError as error:
            self.add(kind, name, error)
        except ModelError as error:
            place = f"{kind} {name!r}: "
            raise type(error)(place + str(error).removeprefix(place)) from error.__cause__
        except (ArithmeticError, LookupError, MemoryError, ValueError) as error:
            if malformed is None:
                raise
            raise malformed(f"{kind} {name!r} is malformed: {error}") from error

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Around a whole import. At its end, one UnsupportedError lists whatever was refused."""
        with suppress(Refused):
            yield
        lines = [f"{kind} {quoted(names, most=3)}: {reason}" for (kind, reason), names in self._names.items()]
        if lines:
            heading = [f"{len(lines)} things in the model are unsupported:"] if len(lines) > 1 else []
            refusal = SymbolicSizeError if self._are_all_of_sizes else UnsupportedError
            raise refusal(_ITEM.join([*heading, *lines]))


def listed_in(error: UnsupportedError) -> list[str]:
    """Each refusal that the error reports."""
    heading, *refusals = str(error).split(_ITEM)
    return refusals or [heading]
