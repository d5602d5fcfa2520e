"""The tables of `compile --timings`."""

from collections.abc import Callable, Sequence

from tensorkiln.cli.display import fit_names, format_bytes, format_seconds, print_table, print_wrapped
from tensorkiln.tools.profile.compile_time import Piece, Timings, diagnose

_MOST_ROWS = 8
_COLUMNS_OF_NUMBERS = 50


def print_timings(timings: Timings) -> None:
    total = sum(phase.seconds for phase in timings.of("phase"))
    _print_pieces("phase", timings.of("phase"), "share", lambda phase: f"{phase.seconds / total:.0%}")
    _print_pieces("pass", timings.of("pass"), "nodes after", lambda step: str(step.facts["nodes"]))
    for title, pieces in (("kernel", timings.of("kernel")), ("C file", timings.of("file"))):
        made = sorted((piece for piece in pieces if not piece.facts["cached"]), key=lambda piece: -piece.seconds)
        _print_pieces(title, made[:_MOST_ROWS], "size of C", lambda piece: format_bytes(int(piece.facts["characters"])))
        if len(made) > _MOST_ROWS:
            rest = made[_MOST_ROWS:]
            print(f"and {len(rest)} more, which took {format_seconds(sum(piece.seconds for piece in rest))}")
    kernels, files = ("{} of {}".format(*timings.cache_hits(kind)) for kind in ("kernel", "file"))
    compiled_any = any(not piece.facts["cached"] for piece in timings.of("file"))
    rest_of_it = f" and {files} C files" if compiled_any else ", and no C was compiled"
    print(f"\nThe cache had {kernels} kernels{rest_of_it}.")
    if diagnosis := diagnose(timings.pieces):
        print_wrapped(diagnosis)


def _print_pieces(title: str, pieces: Sequence[Piece], heading: str, detail: Callable[[Piece], str]) -> None:
    rows = [
        (fit_names([x.name], _COLUMNS_OF_NUMBERS), format_seconds(x.seconds), format_bytes(x.peak_bytes), detail(x))
        for x in pieces
    ]
    if rows:
        print()
        print_table([(title, "time", "peak memory", heading), *rows])
