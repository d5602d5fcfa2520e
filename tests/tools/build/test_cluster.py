"""A real Dask scheduler and real workers, on loopback."""

import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import onnx
import psutil
import pytest
from distributed import Client, LocalCluster

from models import parse
from tensorkiln.compiler.options import Options
from tensorkiln.tools.build import executors
from tensorkiln.tools.cluster import connection
from tensorkiln.tools.tune.session import on_cluster

SSE2, AVX2 = "x86_64-linux:sse2", "x86_64-linux:avx2"


class Dask:
    def __init__(self, client, folder):
        self.address, self._client, self._folder, self.workers = client.scheduler.address, client, folder, []

    def start_workers(self, *resources):
        for each in resources:
            command = [sys.executable, "-m", "distributed.cli.dask_worker", self.address, "--host", "127.0.0.1"]
            options = ["--no-nanny", "--no-dashboard", "--nthreads", "1", "--local-directory", str(self._folder)]
            # Even with no dashboard a worker serves HTTP, and by default on every interface.
            options += ["--dashboard-address", "127.0.0.1:0"]
            declared = ["--resources", each] if each else []
            self.workers.append(psutil.Popen([*command, *options, *declared], cwd="/", stderr=subprocess.DEVNULL))
        self._client.wait_for_workers(len(self.workers), timeout=120)

    def kill(self, worker):
        self.workers.remove(worker)
        worker.kill()
        worker.wait()

    def busy_worker(self):
        """Waits for one that has started a process."""
        while not (busy := [worker for worker in self.workers if worker.children()]):
            time.sleep(0.01)
        return busy[0]

    def files_left(self):
        return list(self._folder.rglob("tensorkiln-*"))


@pytest.fixture
def dask(tmp_path_factory):
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=0, **loopback) as cluster, Client(cluster, set_as_default=False) as client:
        dask = Dask(client, tmp_path_factory.mktemp("workers"))
        yield dask
        for worker in list(dask.workers):
            with suppress(psutil.Error):
                dask.kill(worker)


@pytest.mark.slow
def test_a_build_survives_the_loss_of_one_of_two_workers(project, dask, monkeypatch):
    monkeypatch.setattr(connection, "_PIECE_BYTES", 2048)  # so that files take several, and one a whole number of them
    dask.start_workers("MEMORY=2e9", None)
    project.list(f'source = "net.onnx"\ntargets = ["host", "{SSE2}"]')
    killer = threading.Thread(target=lambda: dask.kill(dask.busy_worker()), daemon=True)
    killer.start()
    built = project.build("--scheduler", dask.address)
    assert (built.status, built.column("status")) == (0, ["built", "built"])
    assert "lost its worker" in built.err and len(dask.files_left()) == 1  # the dead worker's
    project.assert_computes("out/host/net")

    Path("out").rename("remote")
    project.build()
    for bundle in ("host/net", "x86_64-linux-sse2/net"):
        assert project.contents(f"remote/{bundle}") == project.contents(f"out/{bundle}")


def test_what_a_cluster_cannot_do_is_an_error(project, dask, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE_SECONDS", 2.0)
    assert project.build("--scheduler", dask.address).column("error") == ["the cluster has no workers"]
    monkeypatch.setattr(connection, "PATIENCE_SECONDS", 120.0)

    dask.start_workers(f"memory=2e9 TARGET:{SSE2}=1 TARGET:host=1")
    monkeypatch.setattr(executors, "host_identity", lambda: "another CPU")
    project.list(
        f'source = "net.onnx"\ntargets = ["host", "{AVX2}", "{SSE2}"]',
        f'name = "capped"\nsource = "net.onnx"\ntarget = "{SSE2}"\nmemory = "20MB"',
    )
    on_host, on_avx2, on_sse2, capped = project.build("--scheduler", dask.address).column("error")
    assert "no worker has the same CPU" in on_host and f"TARGET:{AVX2}=1" in on_avx2
    assert on_sse2 is None and "its memory cap" in capped
    assert dask.files_left() == []

    monkeypatch.setattr(connection, "compiler_identity", lambda: "9.9")
    for command in (["build"], ["tune", "net.onnx", "--records", "records.jsonl"]):
        refused = project.run(*command, "--scheduler", dask.address)
        assert refused.status == 1 and "and this is 9.9; install the same one" in refused.err


@pytest.mark.slow
def test_tuning_moves_to_another_worker_when_its_own_is_lost(project, dask):
    dask.start_workers("MEMORY=2e9", "MEMORY=1e9")
    with on_cluster(connection.Cluster(dask.address, lambda notice: None), "net.onnx", Options(), {}, 1) as session:
        [kernel] = session.measurer.call("kernels")
        dask.kill(dask.busy_worker())
        assert set(session.measurer.call("compare", {}, {}, 0).kernels) == {kernel.key}

    onnx.save(parse("(float[64] x) => (float[64] y) { y = Relu(x) }"), "relu.onnx")
    tuned = project.run("tune", "relu.onnx", "--budget", "3600", "--records", "r.jsonl", "--scheduler", dask.address)
    assert (tuned.status, tuned.report["failures"], tuned.report["cpu"]) == (0, [], session.scope.cpu)
    assert tuned.report["candidates"] > 0 and dask.workers[0].children() == []


def test_a_malformed_address_and_a_missing_extra_are_named(project, monkeypatch):
    built = project.build("--scheduler", "nonsense://127.0.0.1")
    assert built.status == 1 and "cannot reach a Dask scheduler at nonsense://" in built.err
    monkeypatch.setitem(sys.modules, "distributed", None)
    built = project.build("--scheduler", "nonsense://127.0.0.1")
    assert built.status == 1 and "tensorkiln[cluster]" in built.err
