import errno
import os
import shutil
from pathlib import Path

import pytest

import tensorkiln as tk
from runtime import plans
from runtime.plans import assert_right, rows_of
from tensorkiln.runtime.memory import allocate_pages
from tensorkiln.support import atomic

FILES = {"libnet.so", "net.h", "net.weights", "manifest.json", "example.c"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_bundle_may_be_renamed_and_stripped_to_what_runs(folder):
    assert set(contents(folder)) == FILES
    moved = folder.rename(folder.with_name("moved"))
    (moved / "net.h").unlink()
    (moved / "example.c").unlink()
    assert_right(tk.load(moved), rows_of(3))


def test_a_loaded_model_saves_the_same_bundle_even_after_its_folder_is_gone(folder, tmp_path):
    model, original = tk.load(folder), contents(folder)
    model.save(folder)
    shutil.rmtree(folder)
    model.save(tmp_path / "new" / "copy")
    assert contents(tmp_path / "new" / "copy") == original


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_bundle_rebuilt_in_place_runs_the_new_code(folder, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(atomic.system, "exchange", lambda a, b: False)
    old = tk.load(folder)
    plans.build(plans.layers(weights=(4, 3, 2, 1), flips=2)).save(folder)
    assert_right(tk.load(folder), rows_of(3), weights=(4, 3, 2, 1), flips=2)
    assert_right(old, rows_of(3))
    assert os.listdir(folder.parent) == ["net"]


def test_copying_files_over_a_loaded_bundle_changes_nothing(folder, tmp_path):
    original, model = contents(folder), tk.load(folder)
    plans.build(plans.layers(weights=(4, 3, 2, 1), flips=2)).save(tmp_path / "new")
    for new in (contents(tmp_path / "new"), dict.fromkeys(FILES, b"")):
        for name, content in new.items():
            (folder / name).write_bytes(content)
        assert_right(model, rows_of(3))
        model.save(tmp_path / "saved")
        assert contents(tmp_path / "saved") == original


@pytest.mark.parametrize("share_weights", [False, True])
def test_only_shared_weights_are_mapped(folder, share_weights):
    with tk.load(folder, share_weights=share_weights) as model:
        assert (str(folder) in Path("/proc/self/maps").read_text()) == share_weights
        plans.build(plans.layers(weights=(4, 3, 2, 1), flips=2)).save(folder)
        assert_right(model, rows_of(3))


def test_weights_that_change_while_they_are_read_are_refused(folder, monkeypatch):
    weights = folder / "net.weights"
    os.utime(weights, (0, 0))

    def overwrite_first(size):
        weights.write_bytes(weights.read_bytes()[:64].ljust(size, b"\1"))
        return allocate_pages(size)

    monkeypatch.setattr("tensorkiln.runtime.bundle.allocate_pages", overwrite_first)
    with pytest.raises(tk.BundleError, match=r"net\.weights was overwritten"):
        tk.load(folder)


@pytest.mark.parametrize("moment", sorted(FILES))
def test_a_load_that_meets_a_save_gets_the_whole_of_one_bundle(folder, monkeypatch, tmp_path, moment):
    pending, open_path = [plans.build(plans.layers(weights=(4, 3, 2, 1), flips=2))], Path.open

    def save_first(path, *arguments, **keywords):
        if path == folder / moment and pending:
            pending.pop().save(folder)
        return open_path(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", save_first)
    tk.load(folder).save(tmp_path / "again")
    assert not pending and contents(tmp_path / "again") == contents(folder)


def test_a_load_waits_for_a_folder_that_is_set_aside(folder, monkeypatch):
    aside = folder.rename(folder.with_name(".tensorkiln-0123456789abcdef.old"))
    monkeypatch.setattr(atomic.time, "sleep", lambda seconds: aside.rename(folder))
    assert_right(tk.load(folder), rows_of(3))


def test_saving_drops_the_old_bundle_and_keeps_the_users_files(folder):
    (folder / "notes.txt").write_text("mine")
    plans.build(plans.addition(), "sum").save(folder)
    assert set(contents(folder)) == {name.replace("net", "sum") for name in FILES} | {"notes.txt"}
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("file", ["notes.txt", "manifest.json", "example.c"])
def test_saving_refuses_a_folder_that_is_not_a_bundle(bundle, tmp_path, file):
    (tmp_path / file).write_text("{}")
    for destination in (tmp_path, tmp_path / file):
        with pytest.raises(tk.BundleError, match="cannot save"):
            bundle.save(destination)
    assert contents(tmp_path) == {file: b"{}"}


def test_saving_refuses_to_lose_what_the_user_put_in_a_bundle(bundle, folder, monkeypatch):
    (folder / "sum.h").write_text("mine")
    with pytest.raises(tk.BundleError, match=r"would overwrite sum\.h"):
        plans.build(plans.addition(), "sum").save(folder)
    (folder / "data").mkdir()
    with pytest.raises(tk.BundleError, match="another folder, data"):
        bundle.save(folder)
    monkeypatch.chdir(folder)
    with pytest.raises(tk.BundleError, match="current"):
        bundle.save(".")


def test_a_failed_save_leaves_the_old_bundle(folder, monkeypatch):
    before, other, write = contents(folder), plans.build(plans.layers(flips=2)), Path.write_bytes

    def fill_the_disk(path, data):
        write(path, data[:10])
        if path.suffix == ".weights":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(tk.BundleError, match="No space left"):
        other.save(folder)
    assert contents(folder) == before
    assert os.listdir(folder.parent) == ["net"]


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("net.weights", lambda data: data[:-1], "cut off"),
        ("net.weights", lambda data: b"", "cut off"),
        ("net.weights", lambda data: plans.build(plans.layers(weights=(0, 0, 0, 0))).weights, "another bundle"),
        ("libnet.so", lambda data: data[:5000], "libnet.so is damaged"),
        ("manifest.json", lambda data: data[:50], "manifest.json is damaged"),
        ("manifest.json", lambda data: data.replace(b'"net"', b'"../net"'), "manifest.json is damaged"),
        ("manifest.json", lambda data: data.replace(b'"version": 1', b'"version": 2'), "upgrade tensorkiln"),
    ],
)
def test_damage_is_named(folder, file, damage, message):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(tk.BundleError, match=message):
        tk.load(folder)


def test_a_missing_bundle_is_named(tmp_path):
    with pytest.raises(tk.BundleError, match=r"manifest\.json: No such file"):
        tk.load(tmp_path / "absent")


@pytest.mark.parametrize("name", ["", "1st", "a-b", "é", "a\n", "../a", "a" * 201])
def test_a_name_must_be_an_identifier(name):
    with pytest.raises(tk.ModelError, match="letters, digits"):
        plans.build(plans.layers(), name)
