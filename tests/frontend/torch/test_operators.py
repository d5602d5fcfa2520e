"""Each family of ATen operators is one program with many results, since exporting is what takes the time."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from pytorch.programs import assert_same, export, interpreted, randn

X = randn(2, 4, 6, 5)
WHOLE = torch.tensor([[-7, -2, 0, 3, 8], [5, -1, 4, -9, 2]])
CASES = {}


def case(*inputs):
    def register(function):
        CASES[function.__name__] = function, inputs
        return function

    return register


@case(torch.tensor([-2.5, -0.5, -0.0, 0.0, 0.3, 1.5, 30.0, math.inf, math.nan]))
def unary(x):
    plain = "abs neg sign reciprocal sqrt rsqrt floor ceil round trunc exp exp2 expm1 log log2 log10 log1p erf sin cos"
    more = "tan tanh asin acos atan sinh cosh asinh acosh atanh isnan isinf isfinite signbit nan_to_num relu sigmoid"
    finite = x[:-2]
    activations = F.gelu, F.silu, F.mish, F.hardswish, F.hardsigmoid, F.relu6, F.elu, F.selu, F.celu, F.softplus
    return (
        [getattr(torch, name)(x) for name in f"{plain} {more}".split()],
        [each(finite) for each in (*activations, F.leaky_relu, F.hardtanh, F.logsigmoid)],
        [F.gelu(finite, approximate="tanh"), x.round(decimals=1), x.clamp(min=0.1), finite.atan2(finite[:, None])],
        [x.fmax(x.flip(0)), x.fmin(x.flip(0)), x.maximum(x.flip(0)), finite.copysign(finite.flip(0))],
    )


@case(WHOLE, randn(2, 5))
def promotion(n, x):
    mask, small = x > 0, n.to(torch.uint8)
    return (
        [n / 2, n * 0.5, n + x, n // 3, n // -3, n % 3, n % -3, n.fmod(3), n**2, 2 ** n.abs(), 1 - n, n.sqrt()],
        [x // 0.3, x % 0.7, n.div(3, rounding_mode="trunc"), x.div(0.3, rounding_mode="trunc"), x.add(n, alpha=2)],
        [n > 2.5, n == x, small + 250, small < n, x.double() * x, x * x.double().sum(), n.int() + n.sum()],
        [mask + mask, mask * x, mask.sum(), ~mask, ~n, mask & (n > 0), n & 3, n << 2, mask > (n > 0), n.floor()],
        [torch.where(mask, n, 0.5), x.masked_fill(mask, -math.inf), n.clamp(-1.5, 2), n.logical_and(x), x.long()],
        [torch.cat([n, x]), small.sum(1), mask.cumsum(1), x.view(torch.int32), x.clamp(n, n + 1)],
    )


TURNS = torch.polar(torch.ones(6, 5), randn(6, 5))


@case(X[0])
def complex_numbers(x):
    z, window = torch.complex(x, x.flip(0)), torch.hann_window(16)
    spectrum = torch.stft(x.flatten(1), 16, 4, window=window, return_complex=True)
    edited = z.clone()
    edited[:, :2] = 1j
    results = (
        [z * TURNS, z * x, 2j * z, z + x, 1 - z, z / TURNS, z / 3, x / z, z.conj() * z, z.exp(), z @ TURNS.mH, edited],
        [torch.cat([z, x], 1).sum(2), torch.where(x > 0, z, 0), torch.einsum("bij,ij->bj", z, TURNS), spectrum],
        [torch.view_as_complex(x.reshape(4, -1, 2)), torch.fft.rfft2(x, norm="ortho"), torch.fft.fft(x, 7, 1)],
        [torch.fft.ifftn(z), torch.fft.fft(z, norm="forward"), 2 / z],
    )
    reals = z.abs(), z.angle(), torch.fft.rfft(x, dim=1).angle(), z.conj().imag, torch.fft.irfft2(z, (6, 9))
    return [torch.view_as_real(y.resolve_conj()) for row in results for y in row], reals


@case(X[0], WHOLE)
def order_and_counts(x, n):
    edges, holed, counts = torch.tensor([-2, 0, 0, 3]), x.masked_fill(x > 1.5, math.nan), n.abs().flatten()
    return (
        [x.median(), x.median(1), holed.median(2, True).values, x.kthvalue(2), n.cummax(1), holed.cummin(1)],
        [torch.bucketize(n, edges), torch.bucketize(holed, edges, right=True), torch.searchsorted(n.sort()[0], -n)],
        [x.histc(5), n.float().histc(4, -2, 4), counts.bincount(), counts.bincount(n.flatten() / 2, 12)],
        [x.repeat_interleave(counts[:5], 2), (n // 3).unique(True, True, True), (n > 0).unique_consecutive(True, True)],
        [torch.cdist(x, x[:1, :2]), torch.cdist(x, x, 1), x[:, :3, :3].det()],
        torch.searchsorted(torch.tensor([-1, 0, 1, 9, 9, math.nan]), holed),
    )


@case(X[0, 0], torch.tensor([1, 5, 2, 2, 0, 3]), torch.tensor([0, 3, 3, 5]))
def bags(table, ids, starts):
    return (
        [F.embedding_bag(ids, table, starts, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")],
        F.embedding_bag(ids, table, starts, mode="sum", per_sample_weights=ids / 2),
        F.embedding_bag(ids.view(2, 3), table),
    )


@case(randn(7, 8, dtype=torch.bfloat16), randn(3, 8, 16, dtype=torch.bfloat16), torch.tensor([2, 2, 7]).int())
def experts(rows, matrices, ends):
    return F.grouped_mm(rows, matrices, offs=ends)


@case(X)
def reductions(x):
    return (
        [x.sum(), x.sum((1, -1), True), x.mean(1), x.prod(2), x.amax((0, 2)), x.min(), x.max(1), x.min(-1, True)],
        [x.argmax(), x.argmin(2), x.argmax(keepdim=True), x.var(), x.std((1, 2)), x.var(1, correction=0)],
        [x.norm(), x.norm(1, 2), x.norm(math.inf, 1), x.norm(3, -1), x.logsumexp(1), F.normalize(x), x.cumsum(2)],
        [(x > 2).any(), (x > -1).all(1), x.softmax(1), x.log_softmax(-1), x.topk(2, 2), x.sort(1), x.argsort()],
        [x.sum(dtype=torch.float64), x.sum().sum(0), x.sum().softmax(0), torch.var_mean(x, 1), x.cumprod(0)],
    )


@case(X)
def movement(x):
    return (
        [x.reshape(8, -1), x.flatten(1), x.permute(3, 0, 2, 1).reshape(-1), x.mT, x[:, None, 1:-1, ::2, -1]],
        [x[:1].squeeze(), x.squeeze(1), x[:, :1].expand(3, -1, 2, -1, -1), x.repeat(2, 1, 1, 2, 1), x.flip(1, -1)],
        [
            x.split(4, 2),
            x.chunk(2, -1),
            x.unbind(0),
            torch.stack([x, -x], 2),
            x.roll(2, 2),
            x.roll(-7),
            x.tril(-1),
            x.triu(1),
        ],
        [
            F.pad(x, (1, 2, -1, 3), value=2.0),
            *(F.pad(x, (1, 2, 2, 0), m) for m in ("reflect", "replicate", "circular")),
        ],
        [x.diagonal(1, 1, 3), x.unfold(2, 3, 2), F.pixel_shuffle(x, 2), x.repeat_interleave(2, 1), x[:, 9:]],
        [F.unfold(x, 2, padding=1), F.fold(x.flatten(2), (7, 6), 2), x.narrow(2, 1, 3), x[0, 0, 0].diag()],
    )


@case(X, torch.tensor([[1, -1, 0], [2, 3, 1]]))
def indexing(x, at):
    first, mask, places = at[0] % 2, x > 0.5, at.abs().view(2, 1, 3, 1)
    return (
        [x[:, at], x[:, at, at], x[first, :, at], x[..., at], x[:, at, :, at[0]], x[mask], x[:, mask[0, :, :, 0]]],
        [x.index_select(2, at[1]), x.gather(2, places), F.embedding(at.abs(), x[0, 0]), mask.nonzero()],
        [x.scatter(1, places, x), x.scatter(1, places, 2.0), x.scatter_add(2, places, x), x.masked_select(mask)],
        [x.scatter_reduce(2, places, x, how, include_self=own) for how in ("amax", "mean") for own in (True, False)],
        [x.index_add(1, at[1], x[:, :3]), x.masked_scatter(mask, -x), F.one_hot(at.abs(), 5)],
        [x.index_put((first, at), x[0, 0], accumulate=True)],
    )


@case(X, torch.tensor([1, -1, 0]))
def writes(x, at):
    results = [x.clone() for _ in range(7)]
    results[0][:, 1:3] = 5
    results[1][:, :, 1::2] += x[:, :, :3]
    results[2][:, at, :, at] = x[0, :3, None, :, 0]
    results[3][x > 0] = 0
    results[4][:, at, at] = x[0, 0, 0]
    results[5][x > 0] *= 3
    view = results[6][-1].transpose(0, 1)
    results[6].relu_()
    view[2].mul_(2)
    return results, view


@case(X)
def creation(x):
    return (
        [torch.arange(5), torch.arange(1, 2, 0.3), torch.arange(9, 0, -2.0), torch.linspace(0, 1, 7), torch.eye(3, 4)],
        [torch.zeros(2, 3), torch.ones_like(x, dtype=torch.int32), x.new_full((2,), 1.5), torch.tensor([1, 2]) * 2],
    )


@case(X, randn(4, 2, 3, 3), randn(4))
def convolutions(x, w, b):
    return (
        [
            F.conv2d(x, w, b, 2, 1, groups=2),
            F.conv2d(x[0, :2], w, None, 1, (2, 1), 2),
            F.conv1d(x[0], x[1, :, :, :2].mT.mT),
        ],
        [F.conv2d(x[:, :2], w[..., :2], b, padding="same"), F.conv_transpose2d(x, w, b, 2, 1, 1, groups=2)],
        [F.conv3d(x[None], w[:, :, None], b), F.linear(x.mT[..., :4], w[..., 0, 0].T, b[:2]), x @ x.mT, b @ b],
        [torch.einsum("abij,abik->ajk", x, x), torch.baddbmm(x[0, 0, :, :1], x[0], x[1].mT, beta=2, alpha=0.5)],
    )


@case(X)
def pools(x):
    return (
        [F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True, return_indices=True), F.max_pool1d(x[0], 2)],
        [F.avg_pool2d(x, 3, 2, 1, ceil, count) for ceil in (False, True) for count in (False, True)],
        [F.avg_pool2d(x[0], 2, divisor_override=3), F.max_pool3d(x, 2), F.adaptive_max_pool2d(x, (4, 2))],
        [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 5), (4, 7))],
    )


@case(X, randn(4))
def norms(x, v):
    row = x[0, 0]
    return (
        [F.batch_norm(x, v, v.abs(), v, -v), F.batch_norm(x, v, v.abs()), F.instance_norm(x, weight=v, bias=v)],
        [
            F.group_norm(x, 2, v, v),
            F.layer_norm(x, (6, 5), row, row),
            F.layer_norm(x, (5,)),
            F.rms_norm(x, (5,), row[0]),
        ],
        [F.batch_norm(x, None, None, training=True), F.prelu(x, v), F.glu(x, 1), F.dropout(x, 0.5, training=False)],
    )


@case(X)
def resampling(x):
    smooth = [{"mode": mode, "align_corners": align} for mode in ("bilinear", "bicubic") for align in (False, True)]
    modes = [{"mode": "nearest"}, {"mode": "nearest-exact"}, *smooth]
    return (
        [F.interpolate(x, scale_factor=(2, 1.7), **mode) for mode in modes],
        [F.interpolate(x, (4, 1), **mode) for mode in modes],
        [F.interpolate(x, (3, 2), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")],
        [F.grid_sample(x, x[..., :2], padding_mode=mode, align_corners=False) for mode in ("zeros", "reflection")],
    )


@case(X, randn(1, 4, 4, 130))
def scales_that_pytorch_ignores(x, wide):
    """Whether an axis that keeps or doubles its size is resampled depends on the mode, the layout and the size."""
    last = wide.contiguous(memory_format=torch.channels_last)
    volume = x[None].expand(2, -1, -1, -1, -1).flatten(0, 1)[None].contiguous(memory_format=torch.channels_last_3d)
    filtered = [{"mode": "bicubic", "antialias": True, "align_corners": align} for align in (False, True)]
    modes = [*({"mode": mode} for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")), *filtered]
    return (
        [F.interpolate(x, scale_factor=(1.15, 2.19), **mode) for mode in modes],
        [F.interpolate(image, scale_factor=(1.2, 1.0)) for image in (wide, last, last[:, :3].clone())],
        [F.interpolate(x[0], scale_factor=1.15, mode=mode) for mode in ("nearest", "linear")],
        [F.interpolate(each, scale_factor=1.15) for each in (volume, volume.contiguous())],
        F.interpolate(volume, scale_factor=1.15, mode="trilinear"),
        F.interpolate(wide[..., :26], (4, 22)),
    )


@case(X, torch.tensor([[True, False, True], [False, False, False]]).repeat(3, 2))
def attention(x, mask):
    attend = F.scaled_dot_product_attention
    return (
        [attend(x, x, -x, mask), attend(x, x, x, x @ x.mT, scale=0.1), attend(x[:, :, :4], x, x, is_causal=True)],
        [attend(x, x[:, :2], x[:, 2:], enable_gqa=True), attend(x[0], x[1], x[1])],
    )


@case(X)
def control(x):
    counted = torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y * x), (torch.tensor(0), x + 1))
    count = (x[0, 0, 0] > 0).sum().item()
    branches = [torch.cond(x.sum() > edge, lambda y: y.sin() + x, lambda y: y * 2, (x * 3,)) for edge in (-99, 99)]
    return branches, counted, x[..., :count], torch.arange(count), x * x.max().item()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_operators_give_what_pytorch_gives(name):
    function, inputs = CASES[name]
    program = export(function, *inputs)
    feed = dict(zip(program.graph_signature.user_inputs, inputs, strict=True))
    assert_same(interpreted(program)(**feed), function(*inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_keep_their_type(dtype):
    def function(x, w):
        return F.linear(x, w).relu() + 1, x.float().to(dtype).mT, x * x.float(), x == 0.1, torch.cat([x, x * 2])

    x, w = torch.tensor([[0.1, 2.5, -3.0]], dtype=dtype), randn(4, 3, dtype=dtype)
    assert_same(interpreted(export(function, x, w))(x=x, w=w), function(x, w))


def test_scales_of_symbolic_sizes():
    def function(x):
        return [F.interpolate(x, scale_factor=(1.2, 0.7), mode=mode) for mode in ("nearest", "bilinear")]

    run = interpreted(export(function, randn(1, 1, 9, 20), dynamic=[{2: Dim.AUTO, 3: Dim.AUTO}]))
    for x in (randn(1, 1, 4, 90), randn(1, 1, 4, 200), randn(1, 1, 7, 10)):
        assert_same(run(x=x), function(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_what_is_observed_of_a_narrow_float_is_rounded_as_in_pytorch(dtype):
    def function(x):
        y = x * x
        return y / x, (y + 1).float(), y + 1 == y, (x * 1.001).floor(), (y / 4).long().clamp(0, 9), (x + 4096).argmax()

    x = torch.tensor([1, 1.25, -999.5, 0.5, -70], dtype=dtype)
    assert_same(interpreted(export(function, x))(x=x), function(x), atol=0, rtol=0)


@pytest.mark.parametrize("test", [torch.isinf, torch.isfinite, torch.nan_to_num, lambda y: (y - y).isnan()])
def test_an_overflow_of_float16_is_seen_however_far_back_it_was(test):
    def function(x):
        return test(((x @ x.T) / 64).sum(1))

    x = torch.tensor([[300, 1], [0, 8]], dtype=torch.float16)
    assert_same(interpreted(export(function, x))(x=x), function(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(5, 4, 2, bidirectional=True, batch_first=True, proj_size=3),
        lambda: nn.GRU(5, 4, 2, bidirectional=True),
        lambda: nn.RNN(5, 4, nonlinearity="relu", bias=False),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_recurrent_layers(make):
    torch.manual_seed(0)
    layer = make().eval()
    assert_same(interpreted(export(layer, X[0]))(input=X[0]), layer(X[0]))


def test_a_long_running_sum_keeps_its_digits():
    x = torch.full((100_000,), 0.1)
    (result,) = interpreted(export(lambda x: x.cumsum(0), x))(x=x)
    assert result[-1] == x.cumsum(0)[-1].item() == 10_000
