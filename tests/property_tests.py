"""How many random cases a property test tries."""

import os


def seeds(count):
    """TENSORKILN_TEST_ROUNDS=100 makes every property test try a hundred times as many."""
    return range(count * int(os.environ.get("TENSORKILN_TEST_ROUNDS", "1")))
