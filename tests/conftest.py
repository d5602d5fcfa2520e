import os

# The verifiers of the graph, the loop nests and the plan are on in every test, and in every process that one starts.
os.environ.setdefault("TENSORKILN_VERIFY", "1")


def pytest_addoption(parser):
    parser.addoption("--update-goldens", action="store_true", help="rewrite the files in tests/goldens")
