"""Each family of ATen operators is one program with many results, since exporting is what takes the time."""

import math

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # Defines the operators of quantised programs.
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tensorkiln as tk
from pytorch.programs import assert_same, export, interpreted, randn
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.core.dtypes import U8
from tensorkiln.core.progress import Progress
from tensorkiln.ops.primitives.integer import IntegerConv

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


@case(X)
def scans(x):
    def step(state, item):
        total, count = state
        return ((total * 0.5 + item[0] * x[0, 0]).tanh(), count + 1), total * item[1]

    first = x[1, 1] * 2, torch.tensor(0)
    return (
        scan(step, first, (x[0], x[1] * 2)),
        scan(lambda total, item: (total + item, total * 2), x[:, :, 0] + 1, x, dim=2, reverse=True),
        map_rows(lambda row, other: row @ other.T, x[0], x[1, 0] * 2),
    )


@case(X, X.contiguous(memory_format=torch.channels_last), randn(5, 8)[1:, ::2])
def strides(x, last, gaps):
    written, crossed, narrow = last * 2, x + 1, x.half()
    # PyTorch's functional forms of these two have other layouts.
    filled, target = (last + 1).masked_fill_(x > 0, 1), torch.add(last, 1, out=x + 2)
    filled[:, 1] = 3
    written.as_strided((3, 2), (7, 2), 5).add_(100)
    crossed.diagonal(1, 3, 1).mul_(-1)
    return (
        [x.as_strided((3, 4), (2, 1)), x[1].as_strided((2, 3), (0, 40)), x[1, 2].as_strided((4,), (3,), 1)],
        [(last * 2).as_strided((4, 6), (1, 20), 3), x.mT.sin().as_strided((9,), (2,)), last.as_strided((), (), 7)],
        [gaps.as_strided((2, 3), (10, 2)), x.split(2, 1)[1].as_strided((5,), (9,)), narrow.as_strided((3,), (4,))],
        [y.as_strided((9,), (7,)) for y in (filled, target)],
        [written, written.as_strided((9,), (1,)), crossed, x.view(torch.int32).as_strided((2,), (3,))],
        [torch.as_strided_scatter(last, x[0, 0], (6, 5), (2, 13), 1), x.as_strided((0, 3), (999, 1))],
    )


@case(randn(2, 3), randn(4))
def lists_of_tensors(a, b):
    xs, ys, halves = [a * 2, b * 2], [a.abs() + 1, b.abs() + 1], [0.5, -2.0]
    torch._foreach_add_(xs, ys, alpha=3)
    torch._foreach_mul_(xs, [2, -1])
    torch._foreach_sub_(xs, [x.flip(0) for x in xs])
    copies, zeros = ([torch.ones_like(x, dtype=torch.int32) for x in xs] for _ in range(2))
    torch._foreach_copy_(copies, ys)
    torch._foreach_zero_(zeros)
    unary = "abs neg exp sigmoid frac round reciprocal sign max norm rsqrt log1p"
    return (
        [xs, copies, zeros, [getattr(torch, f"_foreach_{name}")(ys) for name in unary.split()]],
        [
            torch._foreach_div(xs, b[0]),
            torch._foreach_pow(2, xs),
            torch._foreach_pow(ys, xs),
            torch._foreach_norm(xs, 1),
        ],
        [torch._foreach_maximum(xs, 0.5), torch._foreach_minimum(xs, ys), torch._foreach_clamp_min(xs, [0, 1])],
        [
            torch._foreach_lerp(xs, ys, 0.3),
            torch._foreach_addcmul(xs, ys, ys, 2),
            torch._foreach_addcdiv(xs, xs, ys, halves),
        ],
    )


@case(randn(2, 3, 3), randn(7, 7, dtype=torch.float64), torch.tensor([[[1.0, 2], [2, 4]], [[0, 1], [3, 0]]]))
def linear_systems(small, large, edge):
    linalg, positive = torch.linalg, large @ large.T + torch.eye(7)
    return (
        [small.inverse(), linalg.inv(large), linalg.inv(small[:, :1, :1]), linalg.inv_ex(edge).info, edge.det()],
        [linalg.solve(small, b) for b in (small[0, 0], small[:, 0], small[0, :, :2], small[:, None])],
        [
            linalg.solve(large, large[:2], left=False),
            linalg.solve_ex(edge[0], edge).info,
            linalg.matrix_power(large, -2),
        ],
        [linalg.slogdet(large), linalg.slogdet(edge), large.det(), positive.logdet()],
        [linalg.solve_triangular(large, positive, upper=up, left=up, unitriangular=up) for up in (False, True)],
        [linalg.cholesky(positive), linalg.cholesky(positive[:3, :3], upper=True), linalg.cholesky_ex(edge).info],
        torch.cholesky_solve(large, positive),
    )


@case(torch.arange(-64, 64).view(4, 32) * 0.05, torch.tensor([0.1, 0.02, 0.3, 0.01]), torch.tensor([0, -3, 5, 100]))
def quantized(x, scales, zeros):
    """Half of the elements are ties."""
    ops, results = torch.ops.quantized_decomposed, []
    for limits in ((-128, 127, torch.int8), (0, 127, torch.uint8), (-(2**15), 2**15 - 1, torch.int16)):
        chosen, symmetric = (
            f.tensor(x, *limits[:2], 1e-6, limits[2]) for f in (ops.choose_qparams, ops.choose_qparams_symmetric)
        )
        for name, parameters in (("tensor", (0.1, 3)), ("tensor", chosen), ("channel", (scales, zeros, 0))):
            levels = getattr(ops, f"quantize_per_{name}")(x, *parameters, *limits)
            results += levels, getattr(ops, f"dequantize_per_{name}")(levels, *parameters, *limits)
        results += chosen, symmetric
    int8, int4 = (-128, 127, torch.int8), (-8, 7, torch.int8, 16)
    # PyTorch traces this one with other types than it computes.
    symmetric = [each.float() for each in ops.choose_qparams_per_token(x, torch.int8)]
    for rows in (ops.choose_qparams_per_token_asymmetric(x, torch.int8), symmetric):
        levels = ops.quantize_per_token(x, *rows, *int8)
        results += rows, levels, ops.dequantize_per_token(levels, *rows, *int8, torch.float32)
    groups = torch.stack([scales, scales * 2], 1), torch.stack([zeros, -zeros], 1) % 4
    levels = ops.quantize_per_channel_group(x, *groups, *int4)
    return results, levels, ops.dequantize_per_channel_group(levels, *groups, *int4, torch.float32)


WINDOW = create_block_mask(lambda b, h, i, j: (i > j) & (i - j < 3), None, None, 6, 6, device="cpu")


@case(X, randn(4, 6, 6), torch.tensor([[0, 0, 1, 1, 1, 2], [0, 1, 1, 1, 1, 1]]))
def flex(x, table, documents):
    def biased(score, b, h, i, j):
        return torch.where(documents[b][i] == documents[b][j], score + table[h, i, j] * table[h][j][i], -math.inf)

    def capped(score, b, h, i, j):
        return (score / 2).tanh() * 2 - torch.exp2(-(h + 1.0)) * (i - j).abs()

    return (
        [flex_attention(x, -x, x * 2, change) for change in (None, biased, capped)],
        flex_attention(x, x[:, :2] * 2, x[:, 2:] * 2, block_mask=WINDOW, scale=0.3, enable_gqa=True),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:Using padding", "ignore:flex_attention called")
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


@pytest.mark.slow
def test_strides_and_systems_of_symbolic_sizes():
    def function(x):
        y = x.T * 2
        windows = y.as_strided((y.shape[0] - 1, 2, y.shape[1]), (y.stride(0), *y.stride()))
        positive = x @ x.T + torch.eye(x.shape[0])
        return windows, x[1:].as_strided((3,), (2,)), positive.inverse(), torch.linalg.cholesky(positive)

    run = interpreted(export(function, randn(4, 6), dynamic=[{0: Dim.AUTO, 1: Dim.AUTO}]))
    for x in (randn(3, 5), randn(7, 4)):
        assert_same(run(x=x), function(x))


def test_as_strided_cannot_reach_beyond_an_input():
    for x in (randn(9)[:4], randn(9)[::2]):
        with pytest.raises(tk.UnsupportedError, match="memory that is not part of the tensor"):
            interpreted(export(lambda x: x.as_strided((5,), (1,)), x))


def test_as_strided_is_refused_where_the_trace_has_the_wrong_strides():
    def function(x):
        return (x.roll(1, 2) + 1).as_strided((6, 4), (7, 2))

    with pytest.raises(tk.UnsupportedError, match="`roll` of a channels-last tensor"):
        interpreted(export(function, X.contiguous(memory_format=torch.channels_last)))
    assert_same(interpreted(export(function, X))(x=X), function(X))


def test_a_write_through_unfold_never_zeroes_what_its_windows_leave_out():
    def write(x, size, step):
        y = x.clone()
        y.unfold(-1, size, step).add_(100)
        return y

    x = randn(2, 6)
    for window in ((2, 4), (4, 4)):
        with pytest.raises(tk.UnsupportedError, match="windows that cover the whole axis"):
            interpreted(export(lambda x, window=window: write(x, *window), x))
    assert_same(interpreted(export(lambda x: write(x, 3, 3), x))(x=x), write(x, 3, 3))


def test_istft_folds_windows_with_and_without_overlap():
    def function(x):
        window = torch.ones(8)
        return [
            torch.istft(torch.stft(x, 8, hop, window=window, return_complex=True), 8, hop, window=window)
            for hop in (2, 8)
        ]

    x = randn(32)
    assert_same(interpreted(export(function, x))(x=x), function(x), atol=1e-5, rtol=1e-5)


def test_erfc_keeps_the_digits_of_its_tail():
    def function(x, y):
        return x.erfc(), y.erfc()

    special = torch.tensor([-math.inf, math.inf, math.nan])
    x, y = torch.cat([torch.linspace(-5, 9, 500), special]), torch.cat([torch.linspace(-7, 26, 500), special]).double()
    with tk.compile(export(function, x, y), threads=1) as model:
        singles, doubles = map(torch.from_numpy, model(x.numpy(), y.numpy()))
    torch.testing.assert_close(singles, x.erfc(), rtol=1e-5, atol=0, equal_nan=True)
    torch.testing.assert_close(doubles, y.erfc(), rtol=1e-12, atol=0, equal_nan=True)


def test_a_singular_matrix_fails_the_run():
    x, order = randn(2, 5, 5), Dim("order", max=64)
    with tk.compile(export(lambda x: torch.linalg.inv(x), x, dynamic=[{1: order, 2: order}]), threads=1) as model:
        assert_same([torch.from_numpy(model(x.numpy()))], torch.linalg.inv(x), atol=1e-4, rtol=1e-4)
        x[1, 3] = x[1, 0]
        with pytest.raises(tk.RunError, match=r"a matrix in linalg\.inv is singular"):
            model(x.numpy())


def test_quantised_layers_become_integer_kernels():
    ops, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
    filters, scales, zeros = (randn(8, 8, 3, 3) * 30).to(torch.int8), torch.full((8,), 0.01), torch.zeros(8).long()

    def rounded(x, scale):
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, scale, -5, *limits), scale, -5, *limits)

    def function(x):
        y = F.conv2d(rounded(x, 0.03), ops.dequantize_per_channel(filters, scales, zeros, 0, *limits))
        return rounded(F.max_pool2d(rounded(y, 0.1), 2), 0.1)

    graph = optimize(export(function, randn(1, 8, 6, 6)), Options(), Progress()).graph
    operators = [value.op for value in graph.order()]
    assert sum(isinstance(op, IntegerConv) for op in operators) == 1
    assert sum(x.dtype == U8 != x.operands[0].dtype for x in graph.order() if x.operands) == 2


@pytest.mark.slow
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


def test_strict_math_rounds_every_narrow_result():
    x = torch.tensor([[300, 1], [0, 8]], dtype=torch.float16)
    with tk.compile(export(lambda x: (x * x / x.max()).sum(1), x), strict_math=True, threads=1) as model:
        assert model(x.numpy())[0] == math.inf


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
