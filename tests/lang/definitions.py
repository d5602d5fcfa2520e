"""Operators of each shape that the automatic schedule tells apart, each with its meaning in PyTorch."""

import torch
from torch.nn import functional

from tensorkiln import lang


@lang.operator
def pointwise(x, bias, *, alpha=2.0):
    return lang.stage(lambda i, j: alpha * x[i, j] + lang.sqrt(abs(x[i, j])) * lang.tanh(bias[j]))


@lang.operator
def blur(image):
    edge = lang.extend(image, "edge")

    @lang.stage
    def across(y, x):
        return (edge[y, x - 1] + edge[y, x] + edge[y, x + 1]) / 3

    @lang.stage
    def down(y, x):
        return (across[y - 1, x] + across[y, x] + across[y + 1, x]) / 3

    return down


@lang.operator
def matmul(a, b):
    @lang.stage
    def c(i, j):
        return lang.sum(lambda k: a[i, k] * b[k, j])

    return c


@lang.operator
def softmax(x):
    peak = lang.stage(lambda i: lang.max(lambda j: x[i, j]), name="peak")
    weight = lang.stage(lambda i, j: lang.exp(x[i, j] - peak[i]), name="weight")
    return lang.stage(lambda i, j: weight[i, j] / lang.sum(lambda k: weight[i, k]))


@lang.operator
def attention(q, k, v):
    score = lang.stage(lambda h, i, j: lang.sum(lambda d: q[h, i, d] * k[h, j, d]) * q.shape[2] ** -0.5)
    masked = lang.stage(lambda h, i, j: lang.select(j <= i, score[h, i, j], -1e30))
    weight = lang.stage(lambda h, i, j: lang.exp(masked[h, i, j] - lang.max(lambda n: masked[h, i, n])))
    total = lang.stage(lambda h, i: lang.sum(lambda j: weight[h, i, j]))
    return lang.stage(lambda h, i, d: lang.sum(lambda j: weight[h, i, j] * v[h, j, d]) / total[h, i])


@lang.operator
def convolve(x, w):
    padded = lang.extend(x)
    return lang.stage(lambda o, t: lang.sum(lambda c, r: padded[c, t + r - 1] * w[o, c, r]))


@lang.operator
def strided(x):
    return lang.stage(lambda c, t: lang.max(lambda r: x[c, 2 * t + r], (3,)))


@lang.operator
def enlarge(x):
    return lang.stage(lambda i, j: x[i // 2, x.shape[1] - 1 - j] ** 2)


@lang.operator
def moments(x):
    mean = lang.stage(lambda j: lang.sum(lambda i: x[i, j]) / x.shape[0], name="mean")
    return mean, lang.stage(lambda: lang.sum(lambda i, j: (x[i, j] - mean[j]) ** 2), name="spread")


def _causal(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def _blurred(image):
    return functional.avg_pool2d(functional.pad(image[None], (1, 1, 1, 1), "replicate"), 3, 1)[0]


CASES = {
    "pointwise": (pointwise, lambda x, b: 2 * x + x.abs().sqrt() * b.tanh(), lambda m, n: [(m, n), (n,)]),
    "blur": (blur, _blurred, lambda m, n: [(m, n)]),
    "matmul": (matmul, torch.matmul, lambda m, n: [(m, 5), (5, n)]),
    "softmax": (softmax, lambda x: x.softmax(1), lambda m, n: [(m, n)]),
    "attention": (attention, _causal, lambda m, n: [(2, m, 4), (2, n, 4), (2, n, 3)]),
    "convolve": (convolve, lambda x, w: functional.conv1d(x, w, padding=1), lambda m, n: [(2, n), (m, 2, 3)]),
    "strided": (strided, lambda x: functional.max_pool1d(x, 3, 2), lambda m, n: [(m, n + 2)]),
    "enlarge": (enlarge, lambda x: x.repeat_interleave(2, 0).flip(1) ** 2, lambda m, n: [(m, n)]),
    "moments": (moments, lambda x: (x.mean(0), ((x - x.mean(0)) ** 2).sum()), lambda m, n: [(m, n)]),
}
SIZES = [(1, 1), (5, 17), (25, 64), (50, 131)]


def tensors(shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]
