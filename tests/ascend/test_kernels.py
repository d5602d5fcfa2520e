"""The usual operators, on the simulator, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch

from ascend import operators
from ascend.simulator import Fault, Kernels
from tensorkiln.lang import Input

TYPES = {"single": np.float32, "half": np.float16}
# One element, odd sizes, fewer rows than cores, many tiles, both sides of a tile's capacity, a row that is larger
# than the unified buffer, and nothing at all.
MATRICES = [(1, 1), (1, 7), (2, 63), (5, 1), (37, 129), (500, 17), (3, 5000), (2, 8193), (2, 100_003), (0, 5), (3, 0)]
PRODUCTS = [(1, 1, 1), (1, 70, 33), (17, 9, 1), (130, 131, 257), (3, 66_001, 2), (2, 3, 66_001), (0, 4, 5), (3, 0, 20)]
rng = np.random.default_rng(0)
in_each_type = pytest.mark.parametrize("kind", TYPES)


@pytest.fixture(scope="module")
def kernels(machine, tmp_path_factory):
    bound = {}
    for kind, dtype in TYPES.items():
        matrix, row = Input(("rows", "width"), dtype), Input(("width",), dtype)
        heads = [Input(("heads", tokens, 24), dtype) for tokens in ("queries", "keys", "keys")]
        bound |= {
            f"dispersion_{kind}": operators.dispersion.bind(matrix),
            f"norm_{kind}": operators.rms_norm.bind(matrix, row),
            f"softmax_{kind}": operators.softmax.bind(matrix),
            f"dense_{kind}": operators.dense.bind(
                Input(("rows", "depth"), dtype), Input(("depth", "width"), dtype), row
            ),
            f"attention_{kind}": operators.attention.bind(*heads, Input(("heads",), dtype)),
        }
    with_gradients = [name for name in bound if name.endswith("single") or name.startswith("dispersion")]
    return Kernels(machine, tmp_path_factory.mktemp("kernels"), bound, with_gradients)


def normal(kind, *shapes):
    return [rng.standard_normal(shape).astype(TYPES[kind]) for shape in shapes]


def check(kernels, name, kind, reference, inputs, **options):
    expected = reference(*(x.astype(float) for x in inputs))
    kernels.check(f"{name}_{kind}", inputs, expected, TYPES[kind], **options)


@in_each_type
def test_dispersion_and_its_gradient(kernels, kind):
    for shape in MATRICES:
        x, upstream = normal(kind, shape, shape)
        x = np.abs(x) + 0.125
        check(kernels, "dispersion", kind, lambda x: 2 * x + np.sqrt(x), [x])
        expected = upstream * (2 + 0.5 / np.sqrt(x.astype(float)))
        kernels.check(f"dispersion_{kind}_gradient0", [x, upstream], expected, TYPES[kind])


@in_each_type
def test_rms_norm(kernels, kind):
    for shape in MATRICES:
        check(kernels, "norm", kind, operators.rms_norm_in_numpy, normal(kind, shape, shape[1:]))


@in_each_type
def test_softmax(kernels, kind):
    for shape in MATRICES:
        check(kernels, "softmax", kind, operators.softmax_in_numpy, [10 * x for x in normal(kind, shape)])


@in_each_type
def test_a_product_with_bias_and_gelu(kernels, kind):
    for rows, depth, width in PRODUCTS:
        check(kernels, "dense", kind, operators.dense_in_numpy, normal(kind, (rows, depth), (depth, width), (width,)))


@in_each_type
def test_attention(kernels, kind):
    for heads, queries, keys in [(1, 1, 1), (3, 37, 37), (2, 131, 70), (1, 2, 9001)]:
        inputs = normal(kind, (heads, queries, 24), (heads, keys, 24), (heads, keys, 24), (heads,))
        inputs[3] = np.abs(inputs[3]) / keys
        check(kernels, "attention", kind, operators.attention_in_numpy, inputs)


@pytest.mark.parametrize("cube_cores", [1, 20, 24])
def test_the_number_of_cores_is_read_at_run_time(kernels, cube_cores):
    for shape in [(7, 300), (301, 300)]:
        check(kernels, "softmax", "single", operators.softmax_in_numpy, normal("single", shape), cube_cores=cube_cores)
    inputs = normal("single", (300, 20), (20, 300), (300,))
    check(kernels, "dense", "single", operators.dense_in_numpy, inputs, cube_cores=cube_cores)


def attention_in_torch(q, k, v, slopes):
    distance = (torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])).abs()
    return (30 * torch.tanh(q @ k.mT * (24**-0.5 / 30)) - slopes[:, None, None] * distance).softmax(-1) @ v


GRADIENTS = {
    "norm": (lambda x, gain: torch.rms_norm(x, gain.shape, gain, 1e-5), [[(70, 33), (33,)], [(3, 9001), (9001,)]]),
    "softmax": (lambda x: x.softmax(1), [[(70, 33)], [(3, 9001)]]),
    "dense": (
        lambda x, w, bias: torch.nn.functional.gelu(x @ w + bias),
        [[(133, 21), (21, 70), (70,)], [(0, 21), (21, 70), (70,)]],
    ),
    "attention": (attention_in_torch, [[(2, 9, 24), (2, 13, 24), (2, 13, 24), (2,)]]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_derived_gradients(kernels, name):
    reference, cases = GRADIENTS[name]
    for shapes in cases:
        inputs = normal("single", *shapes)
        leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs]
        result = reference(*leaves)
        (upstream,) = normal("single", result.shape)
        for number, expected in enumerate(torch.autograd.grad(result, leaves, torch.tensor(upstream).double())):
            kernels.check(f"{name}_single_gradient{number}", [*inputs, upstream], expected.numpy())


def test_special_values_stay_in_their_rows(kernels):
    (x,) = normal("single", (4, 9))
    x[0, 3], x[1, :8] = np.nan, -np.inf
    check(kernels, "softmax", "single", operators.softmax_in_numpy, [x])


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("norm", [(2, 3), (4,)], "axis 0 of gain must have the size width"),
        ("norm", [(2, 3, 1), (3,)], "x must have rank 2"),
    ],
)
def test_the_host_refuses_shapes_that_do_not_fit(kernels, name, shapes, message):
    with pytest.raises(Fault, match=message):
        kernels.run(f"{name}_single", normal("single", *shapes), [np.zeros((2, 3), np.float32)])
