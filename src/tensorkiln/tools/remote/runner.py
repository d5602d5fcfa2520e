"""The one file that a `--via` command is given."""

from pathlib import Path

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.target import PLATFORMS
from tensorkiln.runtime.sources import c_source
from tensorkiln.toolchain.build import Source
from tensorkiln.toolchain.program import PROGRAM_PLATFORMS, build_program

_FOLDER = Path(__file__).parent
_BIONIC = {
    "libc.so": ("_exit", "mkstemp", "snprintf", "unlink", "usleep", "write"),
    "libdl.so": ("dlclose", "dlerror", "dlopen", "dlsym"),
}
"""What runner.c calls, and the runtime does not."""


def runner_for(platform: str) -> tuple[str, bytes]:
    """Its file name and its content."""
    if platform == "wasm32":
        return "tensorkiln-runner.mjs", (_FOLDER / "runner.mjs").read_bytes()
    if platform not in PROGRAM_PLATFORMS:
        raise UnsupportedError(f"--via has no runner for {platform}")
    text = c_source("cpu.h", "runner") + (_FOLDER / "runner.c").read_text()
    return "tensorkiln-runner", build_program(Source.baseline(text), PLATFORMS[platform][0], _BIONIC)
