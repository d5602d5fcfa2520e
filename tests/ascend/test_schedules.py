"""Users' schedules: each move shows in the tile program and changes no result, or is refused."""

import numpy as np
import pytest

import tensorkiln as tk
from ascend.operators import softmax_in_numpy
from ascend.simulator import Kernels
from tensorkiln import lang
from tensorkiln.lang import Input, stage


@lang.operator
def layer(x, w):
    linear = stage(lambda i, j: lang.sum(lambda k: x[i, k] * w[j, k]), name="linear")
    weight = stage(lambda i, j: lang.exp(linear[i, j] - lang.max(lambda k: linear[i, k])), name="weight")
    shares = stage(lambda i, j: weight[i, j] / lang.sum(lambda k: weight[i, k]), name="shares")
    return (
        shares,
        stage(lambda k: lang.sum(lambda i: x[i, k]), name="columns"),
        stage(lambda k, i: x[i, k], name="turned"),
    )


def bound(schedule, target="ascend910b"):
    return layer.with_schedule(schedule, target).bind(Input(("rows", "depth")), Input(("width", "depth")))


def tiled(s):
    s["linear.sum"].split("i", "io", "ii", 32).split("j", "jo", "ji", 272).split("k", "ko", "ki", 16)
    s["shares"].split("i", "io", "ii", 3).split("j", "jo", "ji", 48).reorder("io", "jo", "ii", "ji").parallel("io")
    s["columns.sum"].split("k", "ko", "ki", 32).split("i", "io", "ii", 5)
    s["turned"].split("k", "ko", "ki", 7)


def stored(s):
    s["x"].compute_root().split("i1", "outer", "inner", 16)
    s["weight"].compute_root().parallel("i")
    s["linear.sum"].split("j", "jo", "ji", 512)
    s["shares"].split("i", "io", "ii", 64)


# For each stage with a phase of its own, how its tasks and its sweeps step.
STEPS = {
    tiled: {
        "linear.sum": ["i0 = 32*", "j0 = 272*", "depth by 16:"],
        "shares": ["i0 = 3*task", "width by 48:"],
        "columns.sum": ["i0 = 32*task", "rows by 5:"],
        "turned": ["i0 = 7*"],
    },
    stored: {
        "x": ["i1 = 16*"],
        "weight": ["i0 = task"],
        "linear.sum": ["i0 = 32*", "j0 = 512*"],
        "shares": ["i0 = 64*"],
    },
}


@pytest.fixture(scope="module")
def simulated(machine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("schedules")
    return Kernels(machine, folder, {schedule.__name__: bound(schedule) for schedule in STEPS}), folder


@pytest.mark.parametrize("schedule", STEPS)
def test_a_schedule_sets_the_phases_and_their_tiles(simulated, schedule):
    kernels, folder = simulated
    program = (folder / schedule.__name__ / "tiles.txt").read_text().split("\n\n")[0]
    for name, steps in STEPS[schedule].items():
        phases = "".join(text for text in program.split("  phase ") if text.startswith(f"{name}:"))
        assert [step for step in steps if step not in phases] == []
    rng = np.random.default_rng(0)
    for rows, depth, width in [(1, 1, 1), (7, 33, 48), (70, 50, 49), (35, 17, 601), (0, 3, 2)]:
        x, w = (rng.uniform(-1, 1, (n, depth)).astype(np.float32) for n in (rows, width))
        kernels.check(schedule.__name__, [x, w], (softmax_in_numpy(x.astype(float) @ w.T), x.sum(0, float), x.T))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (
            lambda s: s["shares"].split("j", "a", "b", 100),
            r"along j of shares must be a multiple of 16 up to \d+, not 100",
        ),
        (lambda s: s["shares"].split("j", "a", "b", 1024).split("i", "c", "d", 16), "j of shares must be .*, not 1024"),
        (lambda s: s["shares"].split("i", "a", "b", 65), "i of shares must be up to 64"),
        (lambda s: s["turned"].split("i", "a", "b", 32), "i of turned must be 64"),
        (lambda s: s["linear.sum"].split("i", "a", "b", 256).split("j", "c", "d", 128), "j of linear.sum .* up to 64"),
        (lambda s: s["linear.sum"].split("k", "a", "b", 128), "k of linear.sum must be a multiple of 16 up to 64"),
        (lambda s: s["shares"].split("j", "a", "b", 64).parallel("a"), "j of shares cannot be parallel"),
        (lambda s: s["shares"].split("i", "a", "b", 4).parallel("b"), "b of shares lies inside a tile"),
        (lambda s: s["shares"].reorder("j", "i"), "reordered only to i, j"),
        (lambda s: s["shares"].split("j", "a", "b", 64).split("b", "c", "d", 16), "a second split of j"),
        (lambda s: s["shares"].vectorize("j"), "the vector loop j.lane of shares has no meaning"),
        (lambda s: s["shares"].fuse("i", "j", "both"), "fuse of shares has no meaning"),
        (lambda s: s["weight"].compute_at(s["shares"], "i"), "compute_at of weight has no meaning"),
        (lambda s: s["w"].compute_root().reorder_storage("i1", "i0"), "reorder_storage of w has no meaning"),
        (lambda s: s["shares"].prefetch(s["x"], "j", "i"), "prefetch of x has no meaning"),
        (lambda s: s["shares"].specialize("i"), "specialize of shares has no meaning"),
    ],
)
def test_what_the_chip_cannot_do_is_refused(schedule, message):
    with pytest.raises(lang.ScheduleError, match=message):
        tk.compile(bound(schedule), target="ascend910b", emit="source")


def test_a_split_stays_with_its_own_loop():
    """The sum's two axes become one, which a tile does span."""

    @lang.operator
    def centre(x):
        return stage(lambda n, i, j: x[n, i, j] - lang.sum(lambda p, q: x[n, p, q]), name="centre")

    split = centre.with_schedule(lambda s: s["centre"].split("i", "a", "b", 16), "ascend910b")
    with pytest.raises(lang.ScheduleError, match="along i of centre must be 1, not 16"):
        tk.compile(split.bind(Input(("n", "h", "w"))), target="ascend910b", emit="source")


def test_a_schedule_applies_only_to_its_own_target(tmp_path):
    @lang.operator
    def double(x):
        return stage(lambda i: 2 * x[i], name="double")

    elsewhere = double.with_schedule(pytest.fail).with_schedule(pytest.fail, "gpu")
    for name, operator in {"plain": double, "elsewhere": elsewhere}.items():
        tk.compile(operator.bind(Input(("n",))), target="ascend910b", emit="source").save(tmp_path / name)
    assert (tmp_path / "elsewhere" / "tiles.txt").read_text() == (tmp_path / "plain" / "tiles.txt").read_text()
    assert double.with_schedule(pytest.fail, "ascend910b")(np.float32([1, 2])).tolist() == [2, 4]
