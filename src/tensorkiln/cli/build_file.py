"""Reads tensorkiln.toml. docs/build.md has the format."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import typer

from tensorkiln.cli import pixels
from tensorkiln.cli.arrays import read_array
from tensorkiln.cli.options import parse_shapes
from tensorkiln.cli.text_files import read_text
from tensorkiln.compiler.options import Form, PublicOptions, declarations
from tensorkiln.core.dim import Dim
from tensorkiln.core.errors import InputError, TensorkilnError
from tensorkiln.core.pixels import Pixels
from tensorkiln.core.target import DEVICES, GPU_TARGETS, PLATFORMS, split_architectures
from tensorkiln.frontend.hub import PREFIX as HUB_PREFIX
from tensorkiln.tools.build.jobs import BuildFile, Job

VERSION = 1

T = TypeVar("T")
Reader = Callable[[Any, Path], Any]
"""From a TOML value and the file's folder to what the compiler takes. Raises InputError."""

_NAME = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_.-]{0,148}[A-Za-z0-9_])?")
_BYTES = re.compile(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)
_KINDS = {str: "a string", bool: "true or false", int: "a whole number", list: "a list", dict: "a table"}


def _expect(kind: type[T], value: object) -> T:
    if type(value) is not kind:
        raise InputError(f"expected {_KINDS[kind]}, got {value!r}")
    return value


def _flag(value: object, folder: Path) -> bool:
    return _expect(bool, value)


def _text(value: object, folder: Path) -> str:
    return _expect(str, value)


def _path(value: object, folder: Path) -> Path:
    if not (text := _expect(str, value)) or not text.isprintable():
        raise InputError(f"{text!r} is not a path; write / between folders, since a backslash starts an escape")
    return folder / os.path.expanduser(text)


def _one_of(*valid: str) -> Reader:
    return lambda value, folder: _known("value", _expect(str, value), valid)


def _list_of(read: Reader) -> Reader:
    """One item may stand for a list of it."""
    return lambda value, folder: [read(item, folder) for item in (value if isinstance(value, list) else [value])]


def _pairs(value: object, folder: Path) -> object:
    return (_one_of("auto") if isinstance(value, str) else _table_of(_text))(value, folder)


def _table_of(read: Reader) -> Reader:
    def read_table(value: object, folder: Path) -> dict[str, Any]:
        table = {}
        for key, item in _expect(dict, value).items():
            with _within(repr(key)):
                if isinstance(item, dict) and item:
                    dotted = f"{key}.{next(iter(item))}"
                    raise InputError(f'expected a value, got a table; a name with a dot needs quotes: "{dotted}"')
                table[key] = read(item, folder)
        return table

    return read_table


def _shape(value: object, folder: Path) -> tuple[int | str | Dim, ...]:
    if isinstance(value, str):
        return parse_shapes([f"shape={value}"])["shape"]
    return tuple(map(_size, _expect(list, value)))


def _size(value: object) -> int | str | Dim:
    if isinstance(value, dict):
        return Dim(
            **{"name": "", **{_known("key", key, ("name", "min", "max", "typical")): value[key] for key in value}}
        )
    if type(value) not in (int, str) or len(sizes := _shape(str(value), Path())) != 1:
        raise InputError(f'{value!r} is not a size; write 224, "batch" or {{ name = "seq", max = 512 }}')
    return sizes[0]


def _constant(value: object, folder: Path) -> object:
    if isinstance(value, str) and value.endswith(".npy"):
        return read_array(_path(value, folder))
    if not isinstance(value, int | float | list):
        raise InputError(f"expected a number, true, false, a list or an .npy file, got {value!r}")
    return value


def _pixels(value: object, folder: Path) -> Pixels:
    return Pixels(
        **{_known("key", key, _PIXEL_KEYS): _pixel_field(key, item) for key, item in _expect(dict, value).items()}
    )


def _pixel_field(key: str, value: Any) -> Any:
    """As `Pixels` takes it, or as its flag does."""
    if key == "bgr":
        with _within(key):
            return _expect(bool, value)
    if isinstance(value, str):
        flags: dict[str, Any] = {**dict.fromkeys(_PIXEL_KEYS), key: value}
        return getattr(pixels.parse(**flags), key)
    return tuple(value) if isinstance(value, list) else value


_PIXEL_KEYS = [field.name for field in fields(Pixels)]
"""They may also stand directly in a model's table, as they do on the command line."""

_READERS: Mapping[Form, Reader] = {
    Form.SWITCH: _flag,
    Form.COUNT: lambda value, folder: _expect(int, value),
    Form.TEXT: _text,
    Form.PATH: _path,
    Form.NAMES: _list_of(_text),
    Form.PAIRS: _pairs,
    Form.SHAPES: _table_of(_shape),
    Form.CONSTANTS: _table_of(_constant),
    Form.PIXELS: _pixels,
}
_DECLARED = declarations(PublicOptions)
COMPILE_OPTIONS: Mapping[str, Reader] = {
    name: _one_of(*each.choices) if each.choices else _READERS[each.form]
    for name, each in _DECLARED.items()
    if each.form not in (Form.IDENTIFIER, Form.TARGET, Form.OBJECT)
}
"""A model's name and its targets also name its jobs' folders, so they are read apart from these."""

_MISTAKEN_KEYS = {
    **{each.flag[2:]: f"write `{name}`" for name, each in _DECLARED.items() if each.flag and each.flag[2:] not in name},
    **{
        name: "Python objects can be given only to tensorkiln.compile"
        for name, each in _DECLARED.items()
        if each.form == Form.OBJECT
    },
    "threads": "the thread count is chosen when a bundle is opened",
    "output": "the output folder goes above the first [[model]]; to choose a model's results, write `outputs`",
    "version": "it goes above the first [[model]]",
}


def read_build_file(file: Path) -> BuildFile:
    """Raises InputError, with the place of the first mistake."""
    try:
        text = read_text(file)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    with _within(str(file)):
        return _build_file(tomllib.loads(text), file.absolute().parent)


def parse_memory(value: object) -> int:
    """kB, MB, GB and TB are powers of 1000, with or without the B, and KiB and the like are powers of 1024."""
    match = _BYTES.fullmatch(str(value).strip())
    if not match or not float(match[1]):
        raise InputError(f"{value!r} is not an amount of memory, such as 800MB, 16GB or 1.5GiB")
    power = " kmgt".index((match[2] or " ").lower())
    return max(1, int(float(match[1]) * (1024 if match[3] else 1000) ** power))


def _build_file(document: dict[str, Any], folder: Path) -> BuildFile:
    with _within("version"):
        if (version := _expect(int, document.get("version", VERSION))) != VERSION:
            raise InputError(f"this tensorkiln reads version {VERSION}, not {version}{'; upgrade it' * (version > 1)}")
    for key in document:
        if key.replace("-", "_") in _MODEL_KEYS and key != "outputs":
            raise InputError(f"the key {key!r} belongs in a [[model]] table")
        _known("key", key, ("version", "output", "model"))
    with _within("output"):
        output = _path(document.get("output", "out"), folder)
    tables = document.get("model")
    if not (isinstance(tables, list) and tables and all(isinstance(table, dict) for table in tables)):
        raise InputError("expected one or more tables headed [[model]], with double brackets")
    jobs: dict[str, Job] = {}
    for number, table in enumerate(tables, 1):
        with _within(f"model {table.get('name', number)!r}"):
            for job in _jobs(table, folder):
                # Not every file system tells upper case from lower.
                if jobs.setdefault(job.folder.lower(), job) is not job:
                    raise InputError(f"an earlier job also writes {job.folder}; give each its own `name` or target")
    return BuildFile(output, list(jobs.values()), [file for table in tables for file in _option_files(table, folder)])


def _option_files(table: dict[str, Any], folder: Path) -> list[Path]:
    values = [table.get("records"), *table.get("constants", {}).values()]
    return [_path(value, folder) for value in values if isinstance(value, str)]


def _jobs(table: dict[str, Any], folder: Path) -> list[Job]:
    values = {}
    for spelling, value in table.items():
        key = spelling.replace("-", "_")
        if key in _MISTAKEN_KEYS:
            raise InputError(f"unknown key {spelling!r}; {_MISTAKEN_KEYS[key]}")
        if key not in _MODEL_KEYS:
            _known("key", spelling, _MODEL_KEYS)
        if (merged := "targets" if key == "target" else key) in values:
            raise InputError(f"{merged!r} is given twice")
        with _within(spelling):
            values[merged] = _MODEL_KEYS[key](value, folder)
    if loose := {key: values.pop(key) for key in _PIXEL_KEYS if key in values}:
        if "pixels" in values:
            raise InputError(f"there is a `pixels` table, so {next(iter(loose))!r} belongs in it")
        values["pixels"] = _pixels(loose, folder)
    if "source" not in values:
        raise InputError("the key 'source' is missing")
    source, targets, cap = values.pop("source"), values.pop("targets", ["host"]), values.pop("memory", None)
    name = values.pop("name", Path(source).stem)
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a folder; give a `name` of ASCII letters, digits and _, with - or . inside"
        )
    if not targets:
        raise InputError("targets: the list is empty")
    return [Job(name, target, source, values, cap) for target in targets]


def _source(value: object, folder: Path) -> str:
    return value if isinstance(value, str) and value.startswith(HUB_PREFIX) else str(_path(value, folder))


def _target(value: object, folder: Path) -> str:
    name = _expect(str, value)
    plain, _ = split_architectures(name)
    platform = plain.partition(":")[0]
    tiers = [
        target.name for target in (*PLATFORMS.get(platform, ()), *GPU_TARGETS.values()) if target.platform == platform
    ]
    _known("target", plain, [platform, *tiers] if tiers else ["host", *PLATFORMS, *DEVICES])
    return name


_MODEL_KEYS: Mapping[str, Reader] = {
    "name": _text,
    "source": _source,
    "targets": _list_of(_target),
    "target": _list_of(_target),
    "memory": lambda value, folder: parse_memory(value),
    **COMPILE_OPTIONS,
    **dict.fromkeys(_PIXEL_KEYS, lambda value, folder: value),
}


def _known(kind: str, word: str, valid: Collection[str]) -> str:
    if word not in valid:
        [nearest] = difflib.get_close_matches(word.lower(), valid, n=1, cutoff=0)
        raise InputError(f"unknown {kind} {word!r}; the nearest is {nearest!r}, of {', '.join(valid)}")
    return word


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except (TensorkilnError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{place}: {error}") from error
    except typer.BadParameter as error:
        raise InputError(f"{place}: {error.message}") from error
