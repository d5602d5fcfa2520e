"""The options that say what a model expects of a picture."""

import re
from typing import Annotated, Any

import typer

from tensorkiln.core.errors import ModelError
from tensorkiln.core.pixels import Pixels

Range = Annotated[
    str | None,
    typer.Option("--range", metavar="LOW:HIGH", help="What the levels 0 and 255 become: 0:255, 0:1 (default) or -1:1."),
]
Mean = Annotated[
    str | None, typer.Option("--mean", metavar="M[,M,M]", help="Subtracted after --range, in the model's colour order.")
]
Std = Annotated[str | None, typer.Option("--std", metavar="S[,S,S]", help="Divides after --mean.")]
Bgr = Annotated[bool, typer.Option("--bgr", help="The model has blue first.")]
Resize = Annotated[
    str | None, typer.Option("--resize", metavar="N|WxH", help="Resize the picture's shorter side to N, or it to WxH.")
]
Crop = Annotated[str | None, typer.Option("--crop", metavar="N|WxH", help="Keep the centre, after --resize.")]


def parse(
    range: Range = None, mean: Mean = None, std: Std = None, bgr: Bgr = False, resize: Resize = None, crop: Crop = None
) -> Pixels | None:
    """None if no option is given. A command that takes `pixels` gets these parameters as flags."""
    given: dict[str, Any] = {"bgr": True} if bgr else {}
    for name, text, example in (("range", range, "0:255"), ("mean", mean, "0.5,0.5,0.5"), ("std", std, "0.5,0.5,0.5")):
        if text is not None:
            try:
                given[name] = tuple(map(float, text.split(":" if name == "range" else ",")))
            except ValueError:
                raise _misuse(name, example, text) from None
    for name, text in (("resize", resize), ("crop", crop)):
        if text is not None:
            if not (match := re.fullmatch(r"([0-9]{1,18})(?:[xX]([0-9]{1,18}))?", text)):
                raise _misuse(name, "256 or 640x480", text)
            given[name] = (int(match[1]), int(match[2])) if match[2] else int(match[1])
    try:
        return Pixels(**given) if given else None
    except ModelError as error:
        raise typer.BadParameter(str(error)) from error


def _misuse(name: str, example: str, text: str) -> typer.BadParameter:
    return typer.BadParameter(f"expected something like {example}, got {text!r}", param_hint=f"--{name}")
