import subprocess
import sys

import pytest
import torch

import tensorkiln as tk
from lang.definitions import convolve, moments, tensors
from pytorch import training
from tensorkiln import lang
from tensorkiln.torch import custom_op


@lang.operator
def window(x, bias=None, *, taps: tuple[int, ...] = (0, 2), scale=0.5, mode="sum"):
    def element(i, j):
        total = sum(x[i, j + tap] for tap in taps) * scale
        return (total if mode == "sum" else total**2) + (0 if bias is None else bias[i])

    return lang.stage(element)


WINDOW, CONVOLVE = custom_op(window, "tests::window"), custom_op(convolve, "tests::convolve")
MOMENTS = custom_op(moments, "tests::moments", results=2)
CALLS = [
    (WINDOW, [(3, 7)], {}),
    (WINDOW, [(3, 7), (3,)], {"taps": [1, 3], "scale": 2.0, "mode": "square"}),
    (CONVOLVE, [(2, 5), (3, 2, 3)], {}),
    (MOMENTS, [(3, 4)], {}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("op", "shapes", "attributes"), CALLS)
def test_opcheck_and_gradcheck(op, shapes, attributes):
    inputs = tuple(tensor.requires_grad_() for tensor in tensors(shapes, torch.float64))
    assert set(torch.library.opcheck(op, inputs, attributes).values()) == {"SUCCESS"}
    assert torch.autograd.gradcheck(lambda *given: op(*given, **attributes), inputs)


def test_a_backward_pass_of_the_users_own_replaces_the_derived_one():
    rounded = lang.operator(lambda x: lang.stage(lambda i: lang.round(x[i])))
    straight_through = lang.operator(lambda x, upstream: lang.stage(lambda i: lang.select(x[i] < 2, upstream[i], 0)))
    x = torch.tensor([0.4, 1.6, 2.7], requires_grad=True)
    y = custom_op(rounded.with_backward(straight_through), "tests::rounded")(x)
    y.backward(torch.tensor([5.0, 6.0, 7.0]))
    assert (y.tolist(), x.grad.tolist()) == ([0, 2, 3], [5, 6, 0])


def test_bfloat16_tensors_keep_their_type_outside_autocast():
    x = torch.arange(8, dtype=torch.bfloat16).reshape(2, 4).requires_grad_()
    (y := WINDOW(x)).sum().backward()
    torch.testing.assert_close(y, (x[:, :2] + x[:, 2:]) / 2)
    torch.testing.assert_close(x.grad, torch.full_like(x, 0.5))


def test_torch_compile_and_export_keep_the_operator_with_dynamic_sizes():
    class Net(torch.nn.Module):
        def forward(self, x):
            return WINDOW(x.relu(), scale=3.0) + 1

    small, large = tensors([(3, 6), (5, 9)])
    expected = 3 * (large.relu()[:, :-2] + large.relu()[:, 2:]) + 1
    sizes = [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(Net(), (small,), dynamic_shapes=sizes)
    torch.testing.assert_close(program.module()(large), expected)
    torch.testing.assert_close(torch.from_numpy(tk.compile(program)(large.numpy())), expected)
    for backend in ("aot_eager", "tensorkiln"):
        torch.testing.assert_close(torch.compile(Net(), backend=backend, fullgraph=True, dynamic=True)(large), expected)


def test_training_under_autocast_matches_plain_pytorch():
    ours, theirs = (training.train(training.Network(f), 0, autocast=True) for f in (training.OURS, training.plain))
    assert ours[-1] < ours[0] / 5
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.slow
def test_two_processes_train_to_the_same_weights_as_plain_pytorch(tmp_path):
    commands = [[sys.executable, training.__file__, str(rank), tmp_path / "meeting"] for rank in range(2)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    first, second = (process.communicate(timeout=200)[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert first == second != f"{[1.0] * 20}\n"


def test_an_attribute_may_have_any_name_and_a_postponed_annotation():
    @lang.operator
    def scaled(x, *, wanted: "tuple[float, ...]" = (1,), tensors: "Unknown" = 1):  # noqa: F821
        return lang.stage(lambda i: x[i] * wanted[0] * tensors)

    x = torch.ones(1, requires_grad=True)
    custom_op(scaled, "tests::scaled")(x, wanted=[0.5], tensors=3).backward()
    assert x.grad.item() == 1.5


def test_a_wrong_registration_is_explained():
    with pytest.raises(tk.ModelError, match="is like 'mylib::window'"):
        custom_op(window, "window")
    with pytest.raises(tk.ModelError, match="annotate the attribute size"):
        custom_op(lang.operator(lambda x, *, size: x), "tests::untyped")
    with pytest.raises(tk.ModelError, match="cannot declare `float limit=inf`"):
        custom_op(lang.operator(lambda x, *, limit=torch.inf: x), "tests::unlimited")
    with pytest.raises(tk.ModelError, match="pass results=2"):
        custom_op(moments, "tests::miscounted")(torch.ones(2, 2))
