import os
import signal

# The verifiers of the graph, the loop nests and the plan are on in every test, and in every process that one starts.
os.environ.setdefault("TENSORKILN_VERIFY", "1")


def pytest_addoption(parser):
    parser.addoption("--update-goldens", action="store_true", help="rewrite the files in tests/goldens")


def pytest_configure():
    """A shell starts a background job with SIGINT ignored, and every descendant would inherit that.

    So the tests that send a signal get the dispositions of a foreground job, however pytest was started.
    """
    for number, usual in {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}.items():
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, usual)
    if hasattr(signal, "pthread_sigmask"):  # Windows has no masks.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGALRM})
