import io
import math
import pickle
import subprocess
import sys
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import tensorkiln as tk
from pytorch.programs import Function, assert_same, export, interpreted, randn
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.core.progress import Progress
from tensorkiln.frontend.custom import CustomOperator
from tensorkiln.frontend.source import import_model
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.tools.inspection import inspect_model
from tensorkiln.tools.kernels import kernel_names

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout(0.5))
        self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 24)

    def forward(self, image):
        tokens = self.norm(self.stem(image).flatten(2).transpose(1, 2))
        heads = F.gelu(self.mix(tokens)).unflatten(2, (6, 4)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads[:, :2], heads[:, 2:4], heads[:, 4:])


IMAGE = randn(2, 3, 4, 5)


@pytest.fixture(scope="module")
def network():
    model = Network().eval()
    return model, export(model, IMAGE, dynamic=[{0: Dim("batch", max=8), 2: Dim.DYNAMIC}])


def test_a_saved_program_compiles_and_keeps_its_ranges(network, tmp_path):
    model, program = network
    torch.export.save(program, tmp_path / "net.pt2")
    with tk.compile(tmp_path / "net.pt2", threads=1) as compiled:
        assert compiled.name == "net"
        assert [(x.name, x.shape) for x in compiled.inputs] == [("image", ("image_dim0", 3, "image_dim2", 5))]
        for x in (randn(1, 3, 7, 5), randn(8, 3, 1, 5)):
            assert_same([torch.from_numpy(compiled.run({"image": x.numpy()})["output"])], model(x))
        with pytest.raises(tk.InputError, match="image_dim0"):
            compiled(randn(9, 3, 4, 5).numpy())


def test_the_kernels_are_those_that_onnx_gives(network):
    model, program = network
    torch.onnx.export(model, IMAGE, file := io.BytesIO(), input_names=["image"], opset_version=20, dynamo=False)
    options = Options(shapes={"image": tuple(IMAGE.shape)})
    ours, theirs = (kernel_names(optimize(x, options, Progress()).groups).values() for x in (program, file.getvalue()))
    assert list(ours) == list(theirs)


def test_shapes_rename_and_narrow_but_cannot_widen(network):
    program = network[1]
    batch, _, height, _ = import_model(program, {"image": (tk.Dim("n", min=2), 3, 6, 5)}).inputs["image"].shape
    assert (batch.name, batch.low, batch.high, height) == ("n", 2, 8, 6)
    with pytest.raises(
        tk.ModelError, match="axis 3 of input 'image' cannot be w: the program was exported for it to be 5"
    ):
        import_model(program, {"image": (1, 3, 4, "w")})


def test_derived_dimensions_guards_and_size_arithmetic():
    def function(x, y, z):
        n = x.shape[0]
        z = z * 2 if z.shape[0] % 3 == 0 else z
        return x.view(-1, 2).sum(1) + y[1:], x / n**0.5, x[: math.floor(n * 0.75)], z, n // 4

    half = Dim("half", min=2, max=50)
    run = interpreted(
        export(function, randn(8), randn(5), randn(6), dynamic=[{0: 2 * half}, {0: half + 1}, {0: Dim.AUTO}])
    )
    x, y, z = randn(14), randn(8), randn(9)
    *tensors, number = function(x, y, z)
    assert_same(run(x=x, y=y, z=z), [tensors, torch.tensor(number)])
    with pytest.raises(tk.InputError, match="exported for axis 0 of input 'y'"):
        run(x=x, y=randn(7), z=z)
    with pytest.raises(tk.InputError, match=r"inputs with .*z.size\(\)\[0\] % 3"):
        run(x=x, y=y, z=randn(7))


def test_names_constants_and_outputs():
    Pair = namedtuple("Pair", "low high")
    torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="test.Pair")

    def function(X, extra, repeats, *, input):
        X.mul_(repeats)
        return {"sum": X.exp().relu_() + extra["a"][0] + input, "pair": Pair(X - 1, X + 1), "nothing": None}

    x = randn(3)
    program = torch.export.export(Function(function), (x.clone(), {"a": [x.clone()]}, 2), {"input": x.clone()})
    graph = import_model(program)
    assert [*graph.inputs] == ["X", "extra_a_0", "input"]
    assert [*graph.outputs] == ["sum", "pair_low", "pair_high", "X_updated"]
    run = interpreted(
        program, constants={"extra_a_0": [1, 2, 3], "input": np.zeros(3)}, outputs=["exp", "sum", "X_updated"]
    )
    assert_same(run(X=x), [(x * 2).exp(), (x * 2).exp() + torch.tensor([1, 2, 3]), x * 2])
    with pytest.raises(tk.ModelError, match="no value named 'missing'"):
        import_model(program, outputs=["missing"])


def test_all_that_is_unsupported_is_reported_at_once():
    class Training(Network):
        def forward(self, image):
            return self.stem(image), torch.lgamma(image) + torch.poisson(image), F.dropout(image), F.dropout2d(image)

    with pytest.raises(tk.UnsupportedError) as raised:
        import_model(export(Training(), IMAGE))
    for part in (
        "'batch_norm': training mode",
        "'dropout_1'",
        "aten::lgamma 'lgamma'",
        "aten::poisson",
        "'feature_dropout': training mode",
    ):
        assert part in str(raised.value)


def test_a_buffer_that_is_written_to_becomes_an_input_and_an_output():
    class Smoothing(nn.Module):
        def __init__(self):
            super().__init__()
            self.level, self.rate = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.tensor(0.5))

        def forward(self, x):
            return self.level.lerp_(x, self.rate) * 2

    model = nn.Sequential(Smoothing())
    program, level = export(model, randn(3)), torch.zeros(3)
    assert list(import_model(program).outputs) == ["output", "0.level_updated"]
    run = interpreted(program)
    for x in randn(2, 3):
        y, level = run(**{"input": x, "0.level": level})
        assert_same([y, level], [model(x), model[0].level])


def test_a_tensor_that_is_written_to_but_is_no_buffer_becomes_one():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.keys, self.count = torch.ones(4), nn.Buffer(torch.zeros(4)), torch.zeros(2)
            self.cache = SimpleNamespace(keys=self.keys.detach())

        def forward(self, x):
            self.count[:1] += 1
            return self.cache.keys.add_(x) * self.table + self.count.sum()

    program, model = export(Cached(), randn(4)), Cached()
    assert list(import_model(program).outputs) == ["output", "keys_updated", "count_updated"]
    run, keys, count = interpreted(program), torch.zeros(4), torch.zeros(2)
    for x in randn(2, 4):
        y, keys, count = run(x=x, keys=keys, count=count)
        assert_same([y, keys, count], [model(x), model.keys, model.count])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_cache_starts_empty_and_grows_in_place(dtype):
    class Appending(nn.Module):
        def forward(self, x, past):
            present = torch.cat([past, x.to(dtype)], 1)
            return {"present": present, "y": present.float().sum(1)}

    examples, free = (randn(2, 3), randn(2, 5).to(dtype)), {1: Dim.DYNAMIC}
    model = tk.compile(torch.export.export(Appending(), examples, dynamic_shapes=(free, free)), state="auto")
    x = randn(2, 3).numpy()
    first, _ = model(x, torch.zeros(2, 0, dtype=dtype).numpy())
    second, y = model(x, first)
    assert np.shares_memory(first, second)
    np.testing.assert_array_equal(second, np.tile(x.astype(second.dtype), 2))
    np.testing.assert_allclose(y, second.astype(np.float32).sum(1), atol=1e-6)


def test_a_custom_operator_gets_tensors_and_attributes():
    @torch.library.custom_op("frontend_test::scale", mutates_args=())
    def scale(x: torch.Tensor, other: torch.Tensor | None, sizes: list[int], factor: float = 3.0) -> torch.Tensor:
        return x * factor

    class Scale(CustomOperator):
        def _translate(self, graph, operands, attributes):
            assert operands[1:] == [None]
            assert attributes == {"sizes": (1, 2), "factor": 3.0}
            return [ew.multiply(operands[0], attributes["factor"])]

    scale.register_fake(lambda x, *rest: torch.empty_like(x))
    program = export(lambda x: scale(x, None, [1, 2]) + 1, IMAGE)
    assert_same(interpreted(program, operators={"frontend_test::scale": Scale()})(x=IMAGE), IMAGE * 3 + 1)
    with pytest.raises(tk.UnsupportedError, match=r"frontend_test::scale 'scale'.*operators="):
        import_model(program)


def test_a_model_keeps_the_weights_that_it_was_compiled_with(tmp_path):
    layer = nn.Embedding(600, 4)
    ids, before = torch.tensor([5, 599]), layer.weight.detach().clone()
    with tk.compile(export(layer, ids), threads=1) as compiled:
        layer.weight.data.zero_()
        compiled.save(tmp_path / "bundle")
        with tk.load(tmp_path / "bundle") as loaded:
            assert all(np.array_equal(model(ids.numpy()), before[ids]) for model in (compiled, loaded))
        with pytest.raises(tk.RunError, match="out of range"):
            compiled(np.array([-1, 0]))


def test_a_traced_file_knows_its_shapes(network, tmp_path):
    model = network[0]
    torch.jit.trace(model, IMAGE).save(tmp_path / "net.pt")
    assert import_model(tmp_path / "net.pt").inputs["image"].shape == tuple(IMAGE.shape)
    x = randn(3, 3, 4, 5)
    assert_same(interpreted(tmp_path / "net.pt", shapes={"image": ("n", 3, 4, 5)})(image=x), model(x))
    assert inspect_model(tmp_path / "net.pt", Options(), Progress()).operators["aten::gelu"] == 1


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.drop = nn.Embedding(5, 3), nn.Dropout(0.5)

    def forward(self, ids, scale, times: int = 2, shift: torch.Tensor | None = None):
        x = self.drop(self.table(ids))
        if scale.sum() > 0:
            x = x * scale
        return x * times, ids + 1 if shift is None else ids + shift


class Special(nn.Module):
    def forward(self, x):
        return x.lgamma() + x.digamma()


def test_a_scripted_module_needs_shapes():
    model, shapes = torch.jit.script(Scripted().eval()), {"ids": ("n",), "scale": (3,)}
    with pytest.raises(tk.ModelError, match="shape of input 'ids'; pass it in shapes="):
        import_model(model)
    run, ids = interpreted(model, shapes=shapes), torch.tensor([4, 0])
    for scale in (torch.tensor([1.0, 2, 3]), torch.tensor([1.0, 2, -9])):
        assert_same(run(ids=ids, scale=scale), model(ids, scale))
    with pytest.raises(tk.UnsupportedError, match="training mode"):
        import_model(model.train(), shapes)
    with pytest.raises(tk.UnsupportedError, match="training mode"):
        import_model(torch.jit.script(nn.BatchNorm1d(3)), {"input": (2, 3)})
    with pytest.raises(tk.UnsupportedError, match=r"(?s)lgamma.*digamma"):
        import_model(torch.jit.trace(Special(), IMAGE))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def test_weights_and_modules_are_told_how_to_be_exported(tmp_path):
    layer = nn.Linear(2, 2)
    torch.save({"weights": layer.state_dict(), "trap": Trap()}, tmp_path / "checkpoint.pt")
    for source in (tmp_path / "checkpoint.pt", pickle.dumps(Trap(), 2), layer.state_dict(), layer):
        with pytest.raises(tk.ModelError, match=r"torch\.export\.export"):
            tk.compile(source)


def test_telling_what_a_file_is_does_not_import_torch(tmp_path):
    torch.save({}, tmp_path / "empty.pt")
    script = (
        "import sys; from tensorkiln.frontend.source import frontend_for\n"
        "assert [frontend_for(source).format for source in (sys.argv[1], b'onnx')] == ['PyTorch', 'ONNX']\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "empty.pt"], check=True)
