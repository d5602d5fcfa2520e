"""What the package needs of its host. These tests also run on Windows and macOS: see scripts/check_wine.sh."""

import os
import subprocess
import sys

import psutil
import pytest

from tensorkiln.core.target import host
from tensorkiln.support.atomic import replacing_file
from tensorkiln.support.locks import locked_file
from tensorkiln.support.machine import this_cpu
from tensorkiln.support.system import system

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}


def test_the_processor_is_described():
    assert this_cpu().name and host().l1_bytes < host().l2_bytes
    assert 1 <= len(system.allowed_cpus()) <= os.cpu_count()
    assert 1 << 20 < system.peak_memory() < psutil.virtual_memory().total


def test_a_lock_keeps_out_other_locks_but_no_reader(tmp_path):
    (path := tmp_path / "file").write_bytes(b"content")
    with path.open("r+b") as second:
        with path.open("r+b") as first:
            assert system.lock(first.fileno(), wait=False) and not system.lock(second.fileno(), wait=False)
            assert second.read() == b"content"
        assert system.lock(second.fileno(), wait=True)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
def test_a_lock_ends_with_its_block_although_a_copy_of_its_descriptor_lives(tmp_path, monkeypatch):
    """A child that is forked meanwhile has such a copy."""
    copies, lock = [], system.lock
    monkeypatch.setattr(system, "lock", lambda held, wait: copies.append(os.dup(held)) or lock(held, wait))
    with locked_file(tmp_path / "file"):
        pass
    with (tmp_path / "file").open("r+b") as other, open(copies[0]):
        assert lock(other.fileno(), wait=False)


def test_a_file_is_replaced_while_its_writer_holds_it(tmp_path):
    for content in (b"old", b"new\n"):
        with replacing_file(tmp_path / "file") as file:
            file.write(content)
    assert (os.listdir(tmp_path), (tmp_path / "file").read_bytes()) == (["file"], b"new\n")


def test_a_command_is_split_with_its_paths_whole(tmp_path):
    assert system.split_command(f'"{tmp_path / "a b"}" -x') == [str(tmp_path / "a b"), "-x"]


def test_pipes_carry_any_bytes_and_time_out():
    echo = "import os\nwhile data := os.read(0, 99): os.write(1, data)"
    with system.start_group([sys.executable, "-c", echo], **PIPES) as process:
        to, back = process.stdin.fileno(), process.stdout.fileno()
        assert system.write_pipe(to, memoryview(b"\r\n\x1a\n"), 60) == 4
        assert system.read_pipe(back, 99, 60) == b"\r\n\x1a\n"
        with pytest.raises(TimeoutError):
            system.read_pipe(back, 99, 0.01)
        system.kill_group(process.pid)
        process.wait()


def test_a_group_ends_with_all_that_it_has_started():
    sleeper = "import os, time; print(os.getpid(), flush=True); time.sleep(300)"
    starter = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {sleeper!r}], stdout=sys.stdout)"
    with system.start_group([sys.executable, "-c", starter], **PIPES) as process:
        assert int(process.stdout.readline()) != process.pid
        system.kill_group(process.pid)
        # The pipe ends only when the sleeper, which holds it too, has gone.
        assert system.read_pipe(process.stdout.fileno(), 1, 60) == b""
