"""The JavaScript that goes with a WebAssembly module."""

from pathlib import Path

from tensorkiln.runtime.manifest import Manifest

_FOLDER = Path(__file__).parent / "js"


def javascript_files(manifest: Manifest) -> dict[str, bytes]:
    """By name. They are the same for every model, since the loader reads the manifest."""
    is_module = (manifest.platform, manifest.emit) == ("wasm32", "shared")
    return {file: (_FOLDER / file).read_bytes() for file in ("loader.mjs", "example.mjs") if is_module}
