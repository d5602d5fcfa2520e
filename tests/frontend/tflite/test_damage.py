"""A file that is cut off or mutated is imported, or refused with a clear error. Nothing else may happen."""

import random
import sys
import warnings
from contextlib import suppress

import pytest

import tensorkiln as tk
from frontend.tflite import models
from frontend.tflite.builder import Builder, f32
from frontend.tflite.cases import CASES
from property_tests import seeds
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.core.progress import Progress
from tensorkiln.frontend.source import import_model

WHOLE = (
    models.classifier,
    models.wake_word,
    models.counting_loop,
    models.branching,
    models.running_sums,
    models.two_signatures,
    lambda: models.sparse(True),
)


def check(content):
    with warnings.catch_warnings(action="error"), suppress(tk.UnsupportedError):
        try:
            optimize(bytes(content), Options(), Progress())
        except tk.ModelError as error:
            assert "\n" not in str(error)


def mutated(content, rng):
    """A byte, or a whole number, which is likelier to stay a valid table with a wrong meaning."""
    content = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 4))):
        place = rng.randrange(8, len(content) - 4)
        if rng.random() < 0.5:
            content[place] = rng.choice((0, 1, 2, 3, 9, 255, rng.randrange(256)))
        else:
            number = rng.choice((-2, -1, 0, 1, 2, 3, 5, 100_000, 2**31 - 1, -(2**31), 0x7FC00000))
            content[place & -4 : (place & -4) + 4] = number.to_bytes(4, "little", signed=True)
    return content


@pytest.mark.parametrize("seed", seeds(2))
def test_mutated_operators(seed):
    rng = random.Random(seed)
    for case in CASES:
        check(mutated(bytes(case.add_to(Builder())), rng))


@pytest.mark.parametrize("seed", seeds(len(WHOLE)))
def test_mutated_models(seed):
    rng, content = random.Random(seed), bytes(WHOLE[seed % len(WHOLE)]())
    for _ in range(40):
        check(mutated(content, rng))


def test_a_cut_off_file_is_called_that(tmp_path):
    content, path = bytes(models.wake_word()), tmp_path / "cut.tflite"
    for length in (*range(1, 40), *range(40, len(content) - 8, 97)):
        path.write_bytes(content[:length])
        with pytest.raises(tk.ModelError, match=r"cut\.tflite .*truncated or damaged[^\n]*$"):
            import_model(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (b"<html>", "is not a TFLite model"), (b"version https://git-lfs", "Git LFS pointer")],
)
def test_other_files_of_that_name(tmp_path, content, message):
    (path := tmp_path / "model.tflite").write_bytes(content)
    with pytest.raises(tk.ModelError, match=message):
        import_model(path)


def test_a_model_is_recognised_under_any_name(tmp_path):
    (path := tmp_path / "model.bin").write_bytes(bytes(models.two_signatures()))
    assert list(import_model(path).inputs) == ["z", "a"]


def test_a_subgraph_that_calls_itself():
    builder = Builder()
    builder.give(builder.op("WHILE", f32(), cond_subgraph_index=0, body_subgraph_index=0))
    with pytest.raises(tk.ModelError, match="a subgraph calls itself"):
        import_model(bytes(builder))


def test_without_litert_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.schema_py_generated", None)
    with pytest.raises(tk.UnsupportedError, match=r"pip install 'tensorkiln\[tflite\]'"):
        import_model(bytes(models.two_signatures()))
