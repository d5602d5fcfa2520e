"""The declared options of a compile as a command's flags."""

import inspect
from collections.abc import Callable, Collection, Iterable
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from tensorkiln.cli import options, pixels
from tensorkiln.compiler.options import Declaration, Effect, Form, OptionError, Options, declarations

Command = Callable[..., None]


class _Spelling(NamedTuple):
    type: Any
    metavar: str | None = None
    read: Callable[[Any], Any] = lambda value: value
    hint: str = ""
    files: Callable[[Any], Iterable[str | Path]] | None = None
    """Those that a value makes the command read."""


_SPELLINGS = {
    Form.SWITCH: _Spelling(bool),
    Form.COUNT: _Spelling(int, "N"),
    Form.CHOICE: _Spelling(None, read=str),
    Form.IDENTIFIER: _Spelling(str, "NAME", lambda text: text or None),
    Form.TEXT: _Spelling(str, "NAME"),
    Form.TARGET: _Spelling(str, "TARGET", options.checked_target),
    Form.PATH: _Spelling(Path, "FILE", files=lambda path: [path]),
    Form.NAMES: _Spelling(list[str], "VALUE", hint=" Repeatable."),
    Form.PAIRS: _Spelling(list[str], "INPUT=OUTPUT", options.parse_pairs, " Repeatable."),
    Form.SHAPES: _Spelling(list[str], "INPUT=SIZES", options.parse_shapes, " As in x=batch,3,224,224. Repeatable."),
    Form.CONSTANTS: _Spelling(
        list[str],
        "INPUT=VALUE",
        options.parse_constants,
        " A number, a list or an .npy file. Repeatable.",
        options.constant_files,
    ),
}


def compiles(
    *effects: Effect, only: Collection[str] = (), without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Gives a command a flag for each option that has one of these effects, and passes it those as `settings`.

    A command that has the parameter `option_files` also gets the files that those flags name.
    """
    taken = {
        name: each
        for name, each in declarations().items()
        if (each.effect in effects or name in only) and name not in without and each.form != Form.OBJECT
    }
    readers = {name: _reader(name, each) for name, each in taken.items()}

    def decorate(command: Command) -> Command:
        parameters = inspect.signature(command).parameters

        @wraps(command)
        def with_flags(**given: Any) -> None:
            if "option_files" in parameters:
                given["option_files"] = [file for name, each in taken.items() for file in _files(each, given.get(name))]
            values = {name: read(*(given.pop(flag.name) for flag in flags)) for name, (flags, read) in readers.items()}
            try:
                settings = Options(**{name: value for name, value in values.items() if value is not None})
            except OptionError as error:
                raise typer.BadParameter(str(error)) from error
            command(settings=settings, **given)

        own = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters.values() if each.name != "option_files"]
        place = [each.name for each in own].index("settings")
        own[place : place + 1] = [flag for flags, _ in readers.values() for flag in flags]
        vars(with_flags)["__signature__"] = inspect.Signature(own)
        with_flags.__annotations__ = {each.name: each.annotation for each in own}
        return with_flags

    return decorate


def _files(declaration: Declaration, value: Any) -> Iterable[str | Path]:
    spelling = _SPELLINGS.get(declaration.form)
    return spelling.files(value) if spelling and spelling.files and value is not None else ()


def _reader(name: str, declaration: Declaration) -> tuple[list[inspect.Parameter], Callable[..., Any]]:
    """An option's flags, and the function from their values to its own. That gives None if none was used."""
    if declaration.form == Form.PIXELS:
        flags = inspect.signature(pixels.parse).parameters.values()
        return [each.replace(kind=each.KEYWORD_ONLY) for each in flags], pixels.parse
    spelling = _SPELLINGS[declaration.form]
    kind: Any = spelling.type or StrEnum(name, declaration.choices)
    spelled = declaration.flag or f"--{name.replace('_', '-')}"
    metavar = "|".join(declaration.choices) if declaration.choices and spelling.metavar else spelling.metavar
    flag = typer.Option(spelled, metavar=metavar, help=declaration.help + spelling.hint)
    parameter = inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, flag]
    )
    return [parameter], lambda value: None if value is None else spelling.read(value)
