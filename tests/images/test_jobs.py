"""Names, resuming, the safety of inputs, classifiers and the command line."""

import json
import os

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from images.pictures import classifier, distance, doubled, doubler, files_in, read, save, scene
from tensorkiln import images
from tensorkiln.cli import main
from tensorkiln.images import engine
from tensorkiln.images.journal import SUFFIX, open_journal
from tensorkiln.images.survey import result_names


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(6):
        save(tmp_path / "in" / f"{number}.png", scene(seed=number))
    onnx.save(doubler(), "double.onnx")
    return tmp_path


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr("PIL.Image.MAX_IMAGE_PIXELS", 10**8)  # The command lifts it for its process.

    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(line.split())
        return exit.value.code, *capsys.readouterr()

    return run


def test_a_new_format_gives_each_result_a_name_of_its_own():
    names = ["a.png", "a.jpg", "a.jpg.png", "b.JPG", "c.v2/d", "E.gif", "e.bmp", "f.PNG"]
    expected = ["a.png", "a.jpg.png.png", "a.jpg.png", "b.png", "c.v2/d.png", "E.gif.png", "e.bmp.png", "f.PNG"]
    assert result_names(names, ".png") == expected


def test_only_what_has_changed_is_done_again(folder):
    def counts(**settings):
        report = images.process("double.onnx", "in", "out", **settings)
        return report.done, report.resumed

    assert (counts(), counts()) == ((6, 0), (0, 6))
    save(folder / "in/0.png", scene(9, 9))
    os.remove("out/1.png")
    os.truncate("out/2.png", 10)
    with open(f"out/{SUFFIX}", "ab") as journal:
        journal.write(b'{"file": "cut o')
    assert (counts(), counts()) == ((3, 3), (0, 6))
    assert distance(read("out/0.png"), doubled(scene(9, 9))) == 0
    assert counts(format="bmp") == (6, 0)


def test_an_interrupted_job_leaves_whole_files_and_resumes(folder, command, monkeypatch):
    def report(self, phase, done, total):
        if (phase, done) == ("process", 2):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("tensorkiln.cli.display._Lines.report", report)
        status, _, errors = command("images double.onnx in -o out")
    assert (status, "Interrupted" in errors) == (130, True)
    assert {read(folder / "out" / name).shape for name in files_in(folder / "out")} == {(48, 80, 3)}
    status, text, _ = command("images double.onnx in -o out --json")
    assert (status, json.loads(text)["resumed"], json.loads(text)["done"]) == (0, 2, 4)


def test_a_write_that_fails_keeps_the_earlier_result(folder, monkeypatch):
    def fill_disk(colour, alpha, profile, file, *settings):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    save(folder / "out/0.png", scene(5, 5))
    monkeypatch.setattr(engine, "encode", fill_disk)
    report = images.process("double.onnx", "in", "out")
    assert len(report.failures) == 6 and report.failures["0.png"] == "cannot write out/0.png: No space left on device"
    assert files_in(folder / "out") == ["0.png"]
    assert distance(read("out/0.png"), scene(5, 5)) == 0


def test_inputs_are_never_overwritten(folder):
    save(folder / "in/in/0.png", scene(5, 5))
    os.symlink("in", "alias")
    before = {name: (folder / "in" / name).read_bytes() for name in files_in(folder / "in")}
    for output in ("in", "alias", "in/in", "in/0.png"):
        with pytest.raises(tk.InputError):
            images.process("double.onnx", "in", output)
    for source, output, refused in [
        ("in", ".", "in/0.png"),
        ("in/0.png", "in", "0.png"),
        ("in/0.png", "alias/0.png", "0.png"),
    ]:
        (name, reason), *others = images.process("double.onnx", source, output).failures.items()
        assert (name, "is an input" in reason, others) == (refused, True, [])
    with pytest.raises(tk.InputError, match="is the model"):
        images.process("double.onnx", "in", "double.onnx")
    assert {name: (folder / "in" / name).read_bytes() for name in files_in(folder / "in")} == before


def test_results_inside_the_source_are_not_taken_for_inputs(folder):
    assert [images.process("double.onnx", "in", "in/big").done for _ in range(2)] == [6, 0]


def test_two_jobs_cannot_share_their_results(folder):
    with open_journal(folder / "out" / SUFFIX, "first"), pytest.raises(tk.InputError, match="another job"):
        images.process("double.onnx", "in", "out")


def test_the_engine_chooses_where_its_threads_go():
    assert engine.arrange(4, pictures=100, workspace_bytes=10 << 20)[:2] == (4, 1)
    assert engine.arrange(4, pictures=1, workspace_bytes=10 << 20)[:2] == (1, 4)
    assert engine.arrange(4, pictures=100, workspace_bytes=400 << 20)[:2] == (1, 4)


@pytest.mark.parametrize("most_bytes", [1, 1 << 30])
def test_the_pictures_in_flight_are_bounded(folder, monkeypatch, most_bytes):
    flying, counts, decode, encode = [], [], engine.decode, engine.encode
    monkeypatch.setattr(engine, "_MOST_PICTURE_BYTES", most_bytes)
    monkeypatch.setattr(
        engine, "decode", lambda *given: flying.append(0) or counts.append(len(flying)) or decode(*given)
    )
    monkeypatch.setattr(engine, "encode", lambda *given: encode(*given) or flying.pop())
    assert images.process("double.onnx", "in", "out", threads=1).done == 6
    assert max(counts) <= (1 if most_bytes == 1 else 2)


def test_a_classifier_lists_the_best_classes_of_any_size_of_picture(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "colours.onnx")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    save(tmp_path / "in/a.png", np.full((30, 50, 3), (10, 200, 90), np.uint8))
    save(tmp_path / "in/é/b.png", np.full((3, 2, 3), (250, 0, 40), np.uint8))
    for summary in ("Processed 2 pictures", "Done earlier: 2"):
        status, text, _ = command("images colours.onnx in -o in/top.jsonl --range 0:255 --top-k 2 --labels labels.txt")
        assert (status, summary in text) == (0, True)
        blue = {"class": 2, "label": "blue"}
        assert [json.loads(line) for line in (tmp_path / "in/top.jsonl").read_bytes().splitlines()] == [
            {"file": "a.png", "top": [{"class": 1, "label": "green", "score": 200}, {**blue, "score": 90}]},
            {"file": "é/b.png", "top": [{"class": 0, "label": "red", "score": 250}, {**blue, "score": 40}]},
        ]
    assert command("images colours.onnx in -o new/ --range 0:255")[0] == 0
    assert (tmp_path / "new/results.jsonl").is_file()
    with pytest.raises(tk.InputError, match="3 classes, but there are 1 labels"):
        images.process("colours.onnx", "in", "top.jsonl", pixels=images.Pixels(range=(0, 255)), labels=["red"])


def test_the_command_names_a_broken_file_and_shows_where_the_time_went(folder, command):
    (folder / "in/broken.jpg").write_text("no picture")
    status, text, errors = command("images double.onnx in -o out --format webp")
    assert (status, files_in(folder / "out")) == (1, [f"{number}.webp" for number in range(6)])
    assert "error: skipped broken.jpg: it is damaged" in errors
    assert all(f"\n{stage} " in text for stage in ("compile", "decode", "model", "encode"))


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("in --range 255", 2, "range must be"),
        ("in --mean red", 2, "--mean"),
        ("in --resize 4by3", 2, "640x480"),
        ("in --format doc", 2, "format must be"),
        ("missing", 1, "there is no file or folder missing"),
    ],
)
def test_wrong_usage(folder, command, flags, status, message):
    outcome = command(f"images double.onnx {flags} -o out")
    assert (outcome[0], message in outcome[2], os.path.exists("out")) == (status, True, False)


def test_compile_takes_the_same_options(folder, command):
    assert command("compile double.onnx -o bundle --range -1:1 --crop 6x4")[0] == 0
    assert distance(tk.load("bundle")(scene()[None])[0], doubled(scene()[10:14, 17:23])) == 0
