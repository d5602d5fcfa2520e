import os
import subprocess
import sys

import pytest

from tensorkiln.support.atomic import replacing_file, replacing_folder, writing_file


def test_a_file_is_replaced_whole_and_keeps_its_permissions(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    path.chmod(0o640)
    with pytest.raises(KeyboardInterrupt), replacing_file(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_bytes()) == (["file"], b"old")
    with replacing_file(path) as file:
        file.write(b"new")
    assert (os.listdir(tmp_path), path.read_bytes(), path.stat().st_mode & 0o777) == (["file"], b"new", 0o640)


def test_writers_do_not_disturb_each_other(tmp_path):
    with replacing_file(path := tmp_path / "file") as last, replacing_file(path) as first:
        last.write(b"last")
        first.write(b"the first")
    assert path.read_bytes() == b"last"


def test_the_only_writer_removes_what_a_killed_one_left(tmp_path):
    with replacing_file(tmp_path / "file", only_writer=True):
        [staging] = tmp_path.iterdir()
    staging.write_bytes(b"half")
    with replacing_file(tmp_path / "file", only_writer=True):
        pass
    assert os.listdir(tmp_path) == ["file"]


def killed_while(writing, folder):
    """Runs a `with` statement in a process that dies inside it."""
    program = f"import os, pathlib; from tensorkiln.support.atomic import *\nwith {writing}: os._exit(0)"
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)


def test_the_next_writer_in_a_folder_removes_what_killed_ones_left(tmp_path):
    with replacing_folder(tmp_path / "busy") as busy:
        (busy / "file").write_bytes(b"whole")
        killed_while("replacing_folder(pathlib.Path('a')), replacing_file(pathlib.Path('b'))", tmp_path)
        assert len(os.listdir(tmp_path)) == 5
        with replacing_file(tmp_path / "file"):
            pass
    assert sorted(os.listdir(tmp_path)) == ["busy", "file"]
    assert (tmp_path / "busy/file").read_bytes() == b"whole"


def test_a_folder_that_a_killed_writer_had_set_aside_is_not_removed(tmp_path):
    killed_while("replacing_folder(pathlib.Path('a'))", tmp_path)
    [new] = tmp_path.glob("*.new")
    (old := new.with_suffix(".old")).mkdir()
    with replacing_file(tmp_path / "file"):
        pass
    assert old.exists()


def test_a_users_path_may_be_a_link_or_a_pipe(tmp_path):
    (link := tmp_path / "link").symlink_to("file")
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for path in (link, pipe):
            with writing_file(path) as file:
                file.write(b"new")
        assert (reader.read(), (tmp_path / "file").read_bytes()) == (b"new", b"new")
    assert link.is_symlink() and pipe.is_fifo()
