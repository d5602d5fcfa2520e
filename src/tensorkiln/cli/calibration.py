"""The files behind `--calibration`."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import typer

from tensorkiln.cli.arrays import read_archive, read_array
from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError
from tensorkiln.core.pixels import Pixels
from tensorkiln.images.settings import require_pillow
from tensorkiln.runtime.arguments import list_tensors
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.tools.quantize.samples import DataFile

_ARRAY_SUFFIXES = (".npy", ".npz")
_UNNAMED = "arr_0"
"""What `np.savez` calls an array that it is given without a name."""


def data_files(path: Path, inputs: Sequence[Tensor], pixels: Pixels | None) -> list[DataFile]:
    """A folder stands for the arrays in it, or else for its pictures. With `pixels` it is always the pictures."""
    if not path.is_dir():
        if pixels:
            raise typer.BadParameter("the options for pixels need a folder of images", param_hint="--calibration")
        return [DataFile(path, cache(partial(_read_arrays, path, inputs)), in_folder=False)]
    files = sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if not pixels and (arrays := [file for file in files if file.suffix.lower() in _ARRAY_SUFFIXES]):
        return [DataFile(file, partial(_read_arrays, file, inputs)) for file in arrays]
    if files:
        require_pillow()
        from tensorkiln.tools.quantize.pictures import picture_files

        if pictures := picture_files(files, inputs, pixels or Pixels()):
            return pictures
    raise InputError(f"the calibration folder {path} holds no images{'' if pixels else ' and no .npy or .npz files'}")


def _read_arrays(path: Path, inputs: Sequence[Tensor]) -> dict[str, Array]:
    arrays = {_UNNAMED: read_array(path)} if path.suffix.lower() == ".npy" else read_archive(path)
    if not arrays:
        raise InputError(f"calibration data {path}: it holds no arrays")
    if list(arrays) != [_UNNAMED]:
        return arrays
    if len(inputs) > 1:
        raise InputError(f"{path} holds one array, but the model takes {list_tensors(inputs)}; name them in an .npz")
    return {inputs[0].name: arrays[_UNNAMED]}
