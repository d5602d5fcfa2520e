"""The tuner on made-up timings and a made-up clock."""

from itertools import count, product

import numpy as np
import pytest

from tensorkiln.compiler.records import Scope, read_choices, update_choices
from tensorkiln.core.progress import Progress
from tensorkiln.tools.tune.budget import Tuner
from tensorkiln.tools.tune.confirm import confirm
from tensorkiln.tools.tune.predictor import Predictor
from tensorkiln.tools.tune.search import Search
from tensorkiln.tools.tune.trials import Comparison, Ratio, TrialError, Tunable

SCOPE = Scope("Some CPU", "avx2", False)
DEFAULT = "gemm tile=0 band=0"
CYCLES = {f"gemm tile={t} band={b}": 100.0 + 3 * t + 2 * b for t, b in product(range(6), range(6))}
KERNELS = [Tunable(key, key, 1.0, DEFAULT, CYCLES) for key in "abcd"]
BEST = "gemm tile=4 band=0"


def as_estimated(key, label):
    return CYCLES[label]


def tile_4_is_fast(key, label):
    return CYCLES[label] * (0.6 if "tile=4" in label else 1)


class Machine:
    """Its speed swings widely from one pair of runs to the next, and a little within a pair."""

    def __init__(self, cost, broken=(), interrupts=(), overhead=lambda choices: 0):
        self.cost, self.broken, self.interrupts, self.overhead = cost, set(broken), interrupts, overhead
        self.now, self.calls, self.random = 0.0, count(), np.random.default_rng(0)

    def compare(self, incumbent, trial, seconds):
        if next(self.calls) in self.interrupts:
            raise KeyboardInterrupt
        self.now += 1 + seconds
        if self.broken & trial.items():
            raise TrialError("it crashed")
        drift = self.random.uniform(1, 1.5, 6 + int(20 * seconds))
        old, new = self._times(incumbent, drift), self._times(trial, drift)
        whole = Ratio.of_pairs(sum(new.values()) + self.overhead(trial), sum(old.values()) + self.overhead(incumbent))
        return Comparison(whole, {key: Ratio.of_pairs(new[key], old[key]) for key in old})

    def _times(self, choices, drift):
        costs = {key: self.cost(key, choices.get(key, DEFAULT)) for key in "abcd"}
        return {key: cost * drift * self.random.lognormal(0, 0.03, len(drift)) for key, cost in costs.items()}

    def tune(self, file, seconds=60):
        return Tuner(KERNELS, self.compare, file, SCOPE, Progress(), lambda: self.now).run(seconds)


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "records.jsonl").touch()
    return file


def test_it_finds_what_the_estimate_misses_within_the_budget(file):
    machine = Machine(tile_4_is_fast)
    outcome = machine.tune(file, 30)
    assert read_choices(file, SCOPE) == outcome.confirmed.choices == dict.fromkeys("abcd", BEST)
    assert outcome.tried < 2 * len(CYCLES) and 25 < machine.now <= 30


@pytest.mark.parametrize("cost", [as_estimated, lambda key, label: 100])
def test_noise_is_not_recorded(file, cost):
    Machine(cost).tune(file)
    assert file.read_text() == ""


def test_a_gain_that_the_model_pays_for_elsewhere_is_not_recorded(file):
    Machine(tile_4_is_fast, overhead=lambda choices: 60 * len(choices)).tune(file)
    assert file.read_text() == ""


def test_a_broken_candidate_costs_only_itself(file):
    outcome = Machine(tile_4_is_fast, broken=[("b", BEST)]).tune(file, 1000)
    assert [(failure.kernel, failure.choice) for failure in outcome.failures] == [("b", BEST)]
    assert read_choices(file, SCOPE) == {**dict.fromkeys("acd", BEST), "b": "gemm tile=4 band=1"}
    assert outcome.tried == 4 * (len(CYCLES) - 1)


def test_a_second_tune_keeps_good_records_and_drops_slow_and_broken_ones(file):
    others = {"d": "gone from=this_release", "of another model": BEST}
    update_choices(file, SCOPE, {"a": BEST, "b": "gemm tile=5 band=5", "c": BEST, **others})
    Machine(lambda key, label: 50 if label == BEST and key == "a" else CYCLES[label], [("c", BEST)]).tune(file)
    assert read_choices(file, SCOPE) == {"a": BEST, **others}


def test_a_winner_that_is_not_confirmed_leaves_the_earlier_record():
    confirmed = confirm(Machine(tile_4_is_fast).compare, {"a": "gemm tile=1 band=0"}, {"a": BEST}, 2)
    assert confirmed.choices == {"a": BEST}


def test_ctrl_c_keeps_what_was_found(file):
    assert Machine(tile_4_is_fast, interrupts={15}).tune(file).interrupted
    assert read_choices(file, SCOPE) == dict.fromkeys("abcd", BEST)


def test_a_second_ctrl_c_keeps_only_what_was_confirmed(file):
    update_choices(file, SCOPE, {"a": BEST})
    outcome = Machine(tile_4_is_fast, interrupts={15, 16}).tune(file)
    assert outcome.interrupted and read_choices(file, SCOPE) == outcome.confirmed.choices == {"a": BEST}


def test_time_goes_where_the_profile_says():
    kernels = [Tunable("a", "a", 1.0, DEFAULT, CYCLES), Tunable("b", "b", 0.001, DEFAULT, CYCLES)]
    search = Search(kernels, Machine(lambda key, label: 100 if label == DEFAULT else 50).compare)
    next(search.run({}, 1))
    assert set(search.best) == {"a"}


def test_what_one_kernel_shows_guides_the_others_of_its_family():
    predictor = Predictor(KERNELS)
    for key in "ab":
        predictor.observe(key, DEFAULT, BEST, 0.6)
    gains = predictor.expected_gains("c", DEFAULT)
    assert max(gains, key=gains.get) == BEST
