import pytest

from passes.optimized import Optimized


@pytest.mark.parametrize(("shape", "steps"), [("1,64,64,16", 2), ("1,8,8,16", 1), ("8,64,64,2", 1)])
def test_only_a_long_reduction_with_few_results_takes_two_steps(shape, steps):
    result = Optimized(f"(float[{shape}] x) => (float[] y) {{ y = ReduceMax(x, axes) }}", axes=[1, 2])
    assert result.ops == {"reduce": steps}
