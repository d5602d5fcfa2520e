"""The machine behind a `--via` command, and libraries that are loaded there."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import RunError
from tensorkiln.core.target import PLATFORMS, Target, split_platform
from tensorkiln.runtime.description import LibraryMemory
from tensorkiln.tools.remote.link import Link, Operation
from tensorkiln.tools.remote.runner import runner_for


@dataclass(frozen=True)
class Facts:
    cpu: str
    """Spelled as it would be by a tensorkiln that ran there, unless its cores are of several kinds."""
    cpus: int
    tiers: frozenset[str]
    peak_memory_bytes: int
    """Of the runner's process so far."""

    @classmethod
    def parse(cls, text: str, platform: str) -> Self:
        def every(key: str) -> list[str]:
            return re.findall(rf"^{key}\s*:[ \t]*(.*)", text, re.MULTILINE)

        def number(key: str) -> int:
            return int(next(iter(every(key)), "0").split()[0])

        cores = dict.fromkeys(map(" ".join, zip(every("CPU implementer"), every("CPU part"), strict=False)))
        architecture, _ = split_platform(platform)
        is_arm = architecture in ("aarch64", "armv7")
        name = f"{architecture} {' + '.join(cores)}" if cores and is_arm else " ".join(every("brand")[0].split())
        # runtime/c/plan.h gives the tiers their bits in this order.
        tiers = (target.tier for bit, target in enumerate(PLATFORMS[platform]) if number("tiers") >> bit & 1)
        return cls(name, max(number("cpus"), 1), frozenset(tiers), number("VmHWM") << 10)

    def best_of(self, tiers: Sequence[Target]) -> Target:
        """The one that a library with these tiers would choose."""
        if runnable := [target for target in tiers if target.features <= self.tiers]:
            return runnable[-1]
        raise RunError(f"the device's CPU ({self.cpu}) lacks {tiers[0].tier}; try --target {tiers[0].platform}")


class RemoteMachine(AbstractContextManager["RemoteMachine"]):
    """Holds one runner, which any number of libraries share."""

    def __init__(self, command: Sequence[str], platform: str, scratch: Path | None = None) -> None:
        """`scratch` is a folder for temporary files, for a process that may be killed before it can remove them."""
        self.platform, self.link = platform, Link(command, *runner_for(platform), scratch)

    def facts(self) -> Facts:
        return Facts.parse(self.link.ask(Operation.DESCRIBE)[1].decode(errors="replace"), self.platform)

    def __exit__(self, *exception: object) -> None:
        self.link.close()


class Block(NamedTuple):
    address: int
    size: int


class Called(NamedTuple):
    result: int
    """A whole register. Only the bits of the function's own type have a meaning."""
    seconds: Array
    """Of each call, by the remote clock."""

    @property
    def status(self) -> int:
        return self.result & 0xFFFFFFFF


class RemoteLibrary(LibraryMemory):
    """A library on a remote machine, with the memory that its functions are given."""

    def __init__(self, machine: RemoteMachine, code: bytes, prefix: str) -> None:
        self._link, self._prefix = machine.link, prefix
        self._handle = self._link.ask(Operation.LOAD, payload=code)[0]
        self._blocks: dict[str, Block] = {}
        self.pointer = np.dtype("<u4" if split_platform(machine.platform)[0] in ("wasm32", "armv7") else "<u8")

    def block(self, purpose: str, size: int) -> Block:
        """Memory that stays for that purpose. Asking for more than it has replaces it."""
        size = max(size, 1)
        if purpose in self._blocks and self._blocks[purpose].size < size:
            self._link.ask(Operation.RELEASE, self._handle, *self._blocks.pop(purpose))
        if purpose not in self._blocks:
            fits = size <= np.iinfo(self.pointer).max
            if not (fits and (address := self._link.ask(Operation.ALLOCATE, self._handle, 0, size)[0])):
                raise RunError(f"the device has not enough memory: {size} bytes for the {purpose}")
            self._blocks[purpose] = Block(address, size)
        return self._blocks[purpose]

    def store(self, purpose: str, array: Array) -> int:
        """The address of a copy."""
        address, content = self.block(purpose, array.nbytes).address, np.ascontiguousarray(array).reshape(-1)
        self._link.ask(Operation.WRITE, self._handle, address, payload=content.view(np.uint8).data)
        return address

    def read(self, address: int, dtype: np.dtype[np.generic], count: int) -> Array:
        return np.frombuffer(self._link.ask(Operation.READ, self._handle, address, count * dtype.itemsize)[1], dtype)

    def read_text(self, address: int) -> str:
        return self._link.ask(Operation.READ_TEXT, self._handle, address)[1].decode(errors="replace")

    def call(self, function: str, *arguments: int, seconds: float = 0.0) -> Called:
        """Once, and then again until `seconds` have passed."""
        symbol, repeat = f"{self._prefix}_{function}\0".encode(), round(seconds * 1e9)
        result, times = self._link.ask(Operation.CALL, self._handle, *arguments, payload=symbol, repeat=repeat)
        return Called(result, np.frombuffer(times, "<i8") / 1e9)

    def close(self) -> None:
        while self._blocks:
            self._link.ask(Operation.RELEASE, self._handle, *self._blocks.popitem()[1])
        self._link.ask(Operation.UNLOAD, self._handle)
