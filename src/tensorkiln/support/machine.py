"""What the operating system says about the machine that this process runs on."""

import platform
from functools import cache

from tensorkiln.support.system import system
from tensorkiln.support.system.interface import Cpu

__all__ = ["Cpu", "this_cpu", "this_platform"]


def this_platform() -> str:
    """Spelled as a target is, such as `aarch64-macos`."""
    architecture, name = platform.machine().lower(), platform.system().lower()
    architecture = {"arm64": "aarch64", "amd64": "x86_64"}.get(architecture, architecture)
    return f"{architecture}-{'macos' if name == 'darwin' else name}"


@cache
def this_cpu() -> Cpu:
    return system.cpu()
