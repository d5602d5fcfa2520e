import threading

from tensorkiln.support.threads import Threads


def test_jobs_beyond_the_limit_wait_and_can_be_cancelled():
    started, may_finish, threads = threading.Barrier(3), threading.Event(), Threads(2)
    futures = [threads.submit(lambda: (started.wait(), may_finish.wait())) for _ in range(4)]
    started.wait()
    threads.shutdown(wait=False, cancel_futures=True)
    may_finish.set()
    threads.shutdown()
    assert [(future.done(), future.cancelled()) for future in futures] == [(True, False)] * 2 + [(True, True)] * 2


def test_a_failure_stays_with_its_job():
    with Threads(1) as threads:
        futures = [threads.submit(divmod, 7, divisor) for divisor in (0, 2)]
    assert (type(futures[0].exception(0)), futures[1].result(0)) == (ZeroDivisionError, (3, 1))
