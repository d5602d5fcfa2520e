"""`compile --timings` and `--trace`."""

import json

import onnx
import pytest

from compiler.scaling import graphs
from tensorkiln.cli import main
from tensorkiln.tools.profile.compile_time import Piece, diagnose


@pytest.fixture
def compile_with(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(graphs.small_layers(6), "net.onnx")

    def run(flags, status=0):
        with pytest.raises(SystemExit) as exit:
            main(f"compile net.onnx -o out {flags}".split())
        assert exit.value.code == status
        return capsys.readouterr().out

    return run


def test_a_cold_compile_and_then_a_warm_one(compile_with, tmp_path):
    cold = json.loads(compile_with("--timings --json --trace trace.json"))["breakdown"]
    assert [phase["name"] for phase in cold["phases"]][:5] == ["import", "optimise", "schedule", "plan", "compile C"]
    assert all(piece["peak_bytes"] > 10e6 for part in ("phases", "passes", "kernels", "files") for piece in cold[part])
    assert (cold["passes"][-1]["nodes"], cold["passes"][-1]["groups"]) == (10, 3)
    assert cold["cache"] == {"kernels": {"hits": 0, "misses": 1}, "files": {"hits": 0, "misses": 3}}

    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    (link,), files = [x for x in spans if x["name"] == "link"], [x for x in spans if x["cat"] == "file"]
    assert len(files) == 3
    assert all(x["ts"] < x["ts"] + x["dur"] <= link["ts"] for x in files)

    library = (tmp_path / "out/libnet.so").read_bytes()
    assert "The cache had 1 of 1 kernels, and no C was compiled." in compile_with("--timings")
    assert "breakdown" not in json.loads(compile_with("--json"))
    assert (tmp_path / "out/libnet.so").read_bytes() == library


def test_a_trace_needs_its_folder_before_any_work(compile_with, tmp_path):
    compile_with("--trace missing/trace.json", status=2)
    assert not (tmp_path / "out").exists()


def pieces(*rows):
    return [Piece(kind, name, 0, 0, seconds, 0, {"nodes": 7, "characters": 9}) for kind, name, seconds in rows]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("phase", "plan", 1)], None),
        ([("phase", name, 3) for name in ("import", "plan", "link")], None),
        ([("phase", "schedule", 8), ("kernel", "fc", 1)], "The phase 'schedule' took 100%"),
        ([("phase", "schedule", 8), ("kernel", "fc", 6)], "Scheduling the one kernel for 'fc' took 75%"),
        ([("phase", "optimise", 8), ("pass", "layout", 6)], "The pass 'layout' took 75%"),
        ([("phase", "compile C", 8), ("file", "a.c", 6)], "The C compiler took 75% of the time for the one file a.c"),
        ([("phase", "compile C", 8), ("file", "a.c", 6), ("file", "b.c", 7)], "The phase 'compile C'"),
    ],
)
def test_the_diagnosis_names_the_narrowest_cause(rows, expected):
    found = diagnose(pieces(*rows))
    assert found is None if expected is None else found.startswith(expected)
