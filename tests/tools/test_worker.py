"""The worker holds a module of the standard library here, whose functions crash or hang on request."""

import signal
import subprocess
import sys
from importlib import import_module

import pytest

from tensorkiln import RunError
from tensorkiln.tools.tune.trials import DeviceFaultError
from tensorkiln.tools.worker import Worker


def test_a_worker_that_dies_is_replaced():
    with Worker("the worker", import_module, "signal") as worker:
        with pytest.raises(RunError, match=r"the worker died \(Terminated"):
            worker.call("raise_signal", signal.SIGTERM)
        assert signal.SIGTERM in worker.call("valid_signals")


def test_a_worker_that_hangs_is_replaced():
    with Worker("the worker", import_module, "signal") as worker:
        with pytest.raises(RunError, match="had not finished"):
            worker.call("pause", timeout=0.01)
        assert signal.SIGTERM in worker.call("valid_signals")


def test_a_worker_whose_gpu_has_faulted_is_replaced():
    with Worker("the worker", import_module, "builtins") as worker:
        process = worker.call("eval", getpid := "__import__('os').getpid()")
        with pytest.raises(DeviceFaultError):
            worker.call("exec", "raise error", {"error": DeviceFaultError("an illegal address")})
        assert worker.call("eval", getpid) != process


def test_a_worker_that_exits_gives_its_own_status():
    with Worker("the worker", import_module, "sys") as worker, pytest.raises(RunError, match="ended with status 3"):
        worker.call("exit", 3)


def test_a_busy_worker_ends_when_its_parent_is_killed():
    script = """
from importlib import import_module
from tensorkiln.tools.worker import Worker
Worker("", import_module, "builtins").call("exec", "import os, signal; os.write(2, b'.'); signal.pause()", {})"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as parent:
        assert parent.stderr.read(1) == b"."
        parent.kill()
        assert parent.stderr.read() == b""  # It returns once the worker, which shares the pipe, has gone.


def test_an_exception_does_not_cost_the_process():
    with Worker("the worker", import_module, "os") as worker:
        process = worker.call("getpid")
        with pytest.raises(RunError, match="TypeError"):
            worker.call("getpid", "an argument too many")
        assert worker.call("getpid") == process
