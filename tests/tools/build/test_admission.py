"""The policy and the dispatcher, with jobs that only pretend to take memory."""

import random
import threading
from types import SimpleNamespace

from tensorkiln.tools.build.admission import Task, admit
from tensorkiln.tools.build.dispatch import Dispatcher
from tensorkiln.tools.build.executors import Builder, LocalExecutor
from tensorkiln.tools.build.jobs import Job, Observer
from tensorkiln.tools.build.process import Outcome
from tensorkiln.tools.build.state import Cost

GB = 10**9


def task(name, memory, seconds=1, cap=None):
    stale = SimpleNamespace(
        job=Job(name, "host", "", {}, cap), files=SimpleNamespace(model="", reader_bytes=0), choices={}
    )
    return Task(stale, 0, seconds, memory)


def names(grants):
    return [grant.task.stale.job.name for grant in grants]


def test_the_longest_go_first_and_shorter_ones_fill_the_room():
    tasks = [task("small", GB), *(task(f"large{n}", 33 * GB, seconds=10 + n) for n in range(3))]
    assert names(admit(tasks, [Builder(16, 70 * GB)], [], 99)) == ["large2", "large1", "small"]
    assert names(admit(tasks, [Builder(1, 70 * GB)], [], 99)) == ["large2"]
    assert names(admit(tasks, [Builder(16, 70 * GB)], [], 1)) == ["large2"]


def test_a_job_that_seems_too_large_runs_alone():
    assert names(admit([task("huge", 99 * GB, 9), task("small", GB)], [Builder(4, 8 * GB)], [], 99)) == ["huge"]


def test_a_lone_job_gets_the_spare_cores():
    [grant] = admit([task("one", GB)], [Builder(4, 8 * GB)], [], 99)
    assert grant.cores == 4 and grant.memory > GB


def test_no_builder_is_ever_overbooked_and_every_job_runs():
    for seed in range(50):
        chance = random.Random(seed)
        builders = [Builder(chance.randint(1, 9), chance.randint(GB, 40 * GB)) for _ in range(chance.randint(1, 3))]
        waiting, running = [task(str(n), chance.randint(1, 33 * GB), chance.random()) for n in range(35)], []
        while waiting:
            for grant in admit(waiting, builders, running, 99):
                waiting.remove(grant.task)
                running.append(grant)
            for builder in builders:
                assert sum(grant.memory for grant in running if grant.builder == builder) <= builder.memory
                assert sum(grant.cores for grant in running if grant.builder == builder) <= builder.cores
            running.pop(chance.randrange(len(running)))


def test_a_remembered_cost_overrules_the_estimate_until_the_source_grows():
    remembered = Cost(seconds=500, peak_bytes=30 * GB, source_bytes=GB)
    stale = task("any", 0).stale
    first, again, grown = (Task.estimate(stale, *case) for case in [(GB, None), (GB, remembered), (2 * GB, remembered)])
    assert 2 * GB < first.memory < 3 * GB and 30 * GB < again.memory < 35 * GB < grown.memory
    assert again.seconds == 500


def test_a_job_that_outgrows_its_room_starts_again_when_there_is_more(tmp_path):
    starts, refused = [], threading.Event()

    class Pretending(LocalExecutor):
        def run(self, builder, assignment):
            starts.append(assignment.request.job.name)
            used = {"steady": 5, "growing": 7, "capped": 2, "boundless": 11}[assignment.request.job.name] * GB
            if assignment.request.job.name == "steady":
                refused.wait()
            if stopped := not assignment.may_continue(used):
                refused.set()
            return Outcome(stopped=stopped, peak_bytes=used)

    def errors(*tasks):
        ended = Dispatcher(Pretending(Builder(2, 10 * GB)), tmp_path, None, Observer()).run(tasks)
        return {each.task.stale.job.name: each.outcome.error for each in ended}

    assert errors(task("growing", GB)) == {"growing": None} and starts == ["growing"]
    assert errors(task("capped", GB, cap=GB)) == {"capped": "it needs more than its memory cap, 1000 MB"}
    assert "all the memory" in errors(task("boundless", GB))["boundless"]
    starts.clear()
    refused.clear()
    assert errors(task("growing", GB), task("steady", 5 * GB)) == {"growing": None, "steady": None}
    assert sorted(starts) == ["growing", "growing", "steady"]
