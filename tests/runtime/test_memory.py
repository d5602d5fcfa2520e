import numpy as np

from tensorkiln.runtime.memory import Recycler


def test_an_output_that_grows_call_by_call_seldom_needs_a_new_block():
    recycler, addresses, last = Recycler(), set(), None
    for size in range(1 << 20, 5 << 18, 4096):
        previous, last = last, recycler.take(size, np.dtype(np.uint8))
        assert last.size == size
        assert previous is None or previous.ctypes.data != last.ctypes.data
        addresses.add(last.ctypes.data)
        del previous
    assert len(addresses) <= 3
