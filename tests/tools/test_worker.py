"""The worker holds a module of the standard library here, whose functions crash or hang on request."""

import signal
from importlib import import_module

import pytest

from tensorkiln.tools.tune.trials import DeviceFaultError, TrialError
from tensorkiln.tools.worker import Worker


def test_a_worker_that_dies_is_replaced():
    with Worker(import_module, "signal") as worker:
        with pytest.raises(TrialError, match=r"died \(Terminated"):
            worker.call("raise_signal", signal.SIGTERM)
        assert signal.SIGTERM in worker.call("valid_signals")


def test_a_worker_that_hangs_is_replaced():
    with Worker(import_module, "signal") as worker:
        with pytest.raises(TrialError, match="had not finished"):
            worker.call("pause", timeout=0.01)
        assert signal.SIGTERM in worker.call("valid_signals")


def test_a_worker_whose_gpu_has_faulted_is_replaced():
    with Worker(import_module, "builtins") as worker:
        process = worker.call("eval", getpid := "__import__('os').getpid()")
        with pytest.raises(DeviceFaultError):
            worker.call("exec", "raise error", {"error": DeviceFaultError("an illegal address")})
        assert worker.call("eval", getpid) != process


def test_an_exception_does_not_cost_the_process():
    with Worker(import_module, "os") as worker:
        process = worker.call("getpid")
        with pytest.raises(TrialError, match="TypeError"):
            worker.call("getpid", "an argument too many")
        assert worker.call("getpid") == process
