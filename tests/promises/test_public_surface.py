"""A program written against a release keeps working. surface.txt lists what it may use, and only ever grows.

`python tests/promises/test_public_surface.py` adds what is new.
"""

import importlib
import inspect
from pathlib import Path

import typer

from tensorkiln.cli import app

SURFACE = Path(__file__).with_name("surface.txt")
MODULES = [
    "tensorkiln",
    "tensorkiln.images",
    "tensorkiln.lang",
    "tensorkiln.onnx_backend",
    "tensorkiln.ort",
    "tensorkiln.text",
    "tensorkiln.torch",
]


def parameters_of(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if not parameter.name.startswith("_"):
            yield f"{name}({parameter.name})" + f" at {place}" * (parameter.kind != parameter.KEYWORD_ONLY)


def python_names():
    for module in map(importlib.import_module, MODULES):
        for short in module.__all__:
            name, thing = f"{module.__name__}.{short}", getattr(module, short)
            yield from parameters_of(name, thing) if inspect.isfunction(thing) or inspect.ismethod(thing) else [name]
            members = inspect.getmembers(thing) if inspect.isclass(thing) and not issubclass(thing, Exception) else ()
            # What an IntEnum inherits differs between releases of Python.
            own = (
                (member, value) for member, value in members if not member.startswith("_") and not hasattr(0, member)
            )
            for member, value in own:
                yield from (
                    parameters_of(f"{name}.{member}", value) if inspect.isfunction(value) else [f"{name}.{member}"]
                )


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"{name} {flag}" for parameter in command.params for flag in parameter.opts if flag.startswith("-"))


def test_nothing_is_taken_away_and_nothing_is_added_unawares():
    assert {*python_names(), *flags()} == set(SURFACE.read_text().splitlines())


if __name__ == "__main__":
    known = SURFACE.read_text().splitlines() if SURFACE.exists() else []
    SURFACE.write_text("".join(f"{line}\n" for line in sorted({*known, *python_names(), *flags()})))
