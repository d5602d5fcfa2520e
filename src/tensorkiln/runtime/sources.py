"""The C files of the runtime, made ready to compile for one model."""

import re
from pathlib import Path

from tensorkiln.core.target import BARE_METAL, split_platform
from tensorkiln.runtime.manifest import TENSORRT, Manifest

_FOLDER = Path(__file__).parent / "c"
_LOCAL_INCLUDE = re.compile(r'^#include "(?!NAME)(.+)"\n', re.MULTILINE)
_PLACEHOLDER = re.compile(r"(?<![A-Z]_)NAME")
"""But not the end of a driver's own name, such as CL_DEVICE_NAME."""
_COMPILERS = {
    "aarch64-android": "aarch64-linux-android24-clang",
    "armv7-android": "armv7a-linux-androideabi24-clang",
    "x86_64-android": "x86_64-linux-android24-clang",
    "aarch64-macos": "cc",
    "aarch64-ios": "xcrun -sdk iphoneos cc -arch arm64",
    "wasm32": "emcc",
    "cortex-m4": "arm-none-eabi-gcc -mcpu=cortex-m4 -mfloat-abi=hard --specs=rdimon.specs",
    "cortex-m55": "arm-none-eabi-gcc -mcpu=cortex-m55 -mfloat-abi=hard --specs=rdimon.specs",
}
"""Where it is not gcc."""
_SHARED_LINKS = {
    "linux": "libNAME.so -Wl,-rpath,'$ORIGIN'",
    "android": "libNAME.so -Wl,-rpath,'$ORIGIN'",
    "macos": "libNAME.dylib -Wl,-rpath,@loader_path",
    "windows": "libNAME.lib",
}


def c_source(file: str, name: str) -> str:
    """A runtime file with `name` for its NAME placeholders, and with the runtime files that it includes pasted in."""
    pasted: set[str] = set()

    def paste(file: str) -> str:
        if file in pasted:
            return ""
        pasted.add(file)
        text = (_FOLDER / file).read_text().replace("#pragma once\n", "")
        return _LOCAL_INCLUDE.sub(lambda include: paste(include[1]), text)

    return _PLACEHOLDER.sub(name, paste(file))


def example_source(manifest: Manifest) -> bytes | None:
    """A C program, unless the library is a WebAssembly module, which C cannot link to."""
    if (manifest.platform, manifest.emit) == ("wasm32", "shared"):
        return None
    before, _, after = (_FOLDER / "example.c").read_text().partition("HOW_TO_BUILD")
    return f"{before}{_how_to_build(manifest)}{after}".replace("NAME", manifest.name).encode()


def module_map(manifest: Manifest) -> dict[str, bytes]:
    """For iOS: the file by which Swift imports the header, under its name."""
    if manifest.platform != "aarch64-ios":
        return {}
    lines = [f"module {manifest.name} {{", f'    header "{manifest.files["header"]}"', "    export *", "}", ""]
    return {"module.modulemap": "\n".join(lines).encode()}


def _how_to_build(manifest: Manifest) -> str:
    compiler, (_, system) = _COMPILERS.get(manifest.platform, "gcc"), split_platform(manifest.platform)
    if manifest.platform == "portable":
        return "cc -std=c11 -O2 *.c -lm -o example"
    if manifest.emit == "source":
        build = "../NAME-build"  # A bundle that holds a folder cannot be saved over.
        return f"cmake -B {build} && cmake --build {build} -t NAME_example && cp {build}/NAME_example example"
    sources, libraries = "example.c", ""
    if TENSORRT in manifest.providers:
        sources += ' NAME_tensorrt.cpp -isystem "$TENSORRT_ROOT/include" -isystem "$CUDA_HOME/include"'
        libraries += ' -L"$TENSORRT_ROOT/lib" -ltensorrt_rtx -lstdc++'
    if manifest.emit == "static":
        libraries += " -pthread -lm" + " -ldl" * bool(manifest.device) if system == "linux" else ""
        libraries += " -lm" * (manifest.platform in BARE_METAL)
        return f"{compiler} {sources} libNAME.a{libraries} -o example"
    return f"{compiler} {sources} {_SHARED_LINKS[system]}{libraries} -o example"
