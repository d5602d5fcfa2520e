import pytest

from gpu import emulator
from gpu.environment import cuda_driver, has_nvidia_gpu
from gpu.phones import phone_arithmetic  # noqa: F401 (a fixture)


@pytest.fixture(autouse=True)
def driver_of_a_test_marked_cuda(request):
    is_marked = request.node.get_closest_marker("cuda")
    if is_marked:
        cuda_driver()
    yield
    if is_marked and not has_nvidia_gpu():
        assert not emulator.take_misuse()
