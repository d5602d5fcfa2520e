"""Tuning records: the candidate that measured fastest, for a kernel on a processor. docs/formats.md has the format."""

import codecs
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

from tensorkiln.core.cache_folder import cache_folder
from tensorkiln.core.errors import InputError
from tensorkiln.core.target import TARGETS, Target
from tensorkiln.support.atomic import replacing_file
from tensorkiln.support.locks import locked_folder
from tensorkiln.support.machine import this_cpu

VERSION = 1
_FIELDS = {"cpu": str, "tier": str, "strict_math": bool, "kernel": str, "choice": str}


class Scope(NamedTuple):
    """Where a record holds."""

    cpu: str
    """Or the GPU's name."""
    tier: str
    """For a GPU, the target's name without its platform, such as `cuda:sm_90`."""
    strict_math: bool
    """The best of the strict candidates may be slower than the default of them all, so the two are kept apart."""
    platform: str = ""
    """Set if it was measured on a GPU or a remote machine, for a named target. That then uses it on any machine."""

    @classmethod
    def here(cls, target: Target, strict_math: bool) -> Self:
        """A GPU's name is left empty, since only a model that is open on it can tell."""
        from tensorkiln.compiler.backends import backend_for  # A build with nothing to do loads no compiler.

        if backend_for(target).has_accelerator:
            return cls("", target.tuning_tier, strict_math, target.platform)
        return cls(this_cpu().name, target.tier, strict_math)


_Records = dict[tuple[Scope, str], str]


def default_file() -> Path:
    return cache_folder() / "records.jsonl"


def recorded_choices(file: str | os.PathLike[str] | None, target: Target, strict_math: bool) -> dict[str, str]:
    """What a compile should use. Unless a file is named, this machine's CPU plays no part in a named target."""
    if file is None and not os.path.exists(default_file()):
        return {}
    records, here = _read(default_file() if file is None else Path(file)), Scope.here(target, strict_math)
    own = {kernel: choice for (scope, kernel), choice in records.items() if scope == here}
    if target.name == "host":
        return own
    # Most kernels of a tier that extends this one are this tier's own, so its records count here too.
    tiers = [each.tier for each in TARGETS.values() if each.platform == target.platform and each.extends(target)]
    devices = {
        kernel: choice
        for tier in (*(tier for tier in tiers if tier != here.tier), here.tier)
        for (scope, kernel), choice in records.items()
        if (scope.platform, scope.tier, scope.strict_math) == (target.platform, tier, strict_math)
    }
    return devices if file is None else own | devices


def read_choices(file: Path, scope: Scope) -> dict[str, str]:
    """A candidate's label by group key."""
    return {kernel: choice for (where, kernel), choice in _read(file).items() if where == scope}


def update_choices(file: Path, scope: Scope, changes: Mapping[str, str | None]) -> None:
    """Replace these kernels' records, or remove those that map to None. Creates the file if there is none."""
    try:
        file = Path(os.path.realpath(file))
        if file.exists() and not file.is_file():
            raise InputError(f"cannot write records to {file}: it is not a regular file")
        file.parent.mkdir(parents=True, exist_ok=True)
        # The lock is the folder's, because the file is replaced while it is held. Readers need none.
        with locked_folder(file.parent), replacing_file(file) as stream:
            old = _read(file) if file.exists() else {}
            new = {**old, **{(scope, kernel): choice for kernel, choice in changes.items()}}
            # Of several devices the last counts, so they stay in the order in which they were tuned.
            places = {where: place for place, where in enumerate([*(where for where, _ in old), scope], 1)}
            keys = sorted(new, key=lambda key: (places[key[0]] if key[0].platform else 0, key))
            stream.writelines(_line(*key, choice).encode() for key in keys if (choice := new[key]))
    except OSError as error:
        raise InputError(f"cannot write records to {file}: {error.strerror}") from error


def _line(scope: Scope, kernel: str, choice: str) -> str:
    where = {name: value for name, value in scope._asdict().items() if name != "platform" or value}
    return json.dumps({"version": VERSION, **where, "kernel": kernel, "choice": choice}) + "\n"


def _read(file: Path) -> _Records:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the records in {file}: {error.strerror}") from error
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    # Concatenation leaves byte order marks anywhere.
    text = content.decode(encoding, errors="replace").replace("\ufeff", "")
    records: _Records = {}
    for number, line in enumerate(text.splitlines(), 1):
        try:
            records.update(map(_parse, _json_values(line)))
        except ValueError as error:
            raise InputError(f"{file}, line {number}: {error}") from error
    return records


def _json_values(line: str) -> Iterator[object]:
    """There are several where a file with no final newline was joined to another."""
    while line := line.strip():
        try:
            value, end = json.JSONDecoder().raw_decode(line)
        except (ValueError, RecursionError) as error:
            raise ValueError("this is not a tuning record, which is a JSON object on one line") from error
        yield value
        line = line[end:]


def _parse(record: object) -> tuple[tuple[Scope, str], str]:
    if not isinstance(record, dict) or type(version := record.get("version")) is not int or version < 1:
        raise ValueError("this is not a tuning record, since it has no version")
    if version > VERSION:
        raise ValueError(f"the record has version {version}, and this tensorkiln reads up to {VERSION}; upgrade it")
    for name, kind in _FIELDS.items():
        if not isinstance(record.get(name), kind):
            raise ValueError(f"the record needs {name!r}, as {'a string' if kind is str else 'true or false'}")
    if not isinstance(platform := record.get("platform", ""), str):
        raise ValueError("the record's 'platform' must be a string")
    return (Scope(record["cpu"], record["tier"], record["strict_math"], platform), record["kernel"]), record["choice"]
