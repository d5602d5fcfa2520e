import os

import pytest

from tensorkiln.support.atomic import replacing_file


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
