"""Attention with soft-capped scores and a penalty on distance, as one kernel. Needs the `torch` extra.

It has no schedule. The automatic one keeps a band of queries' scores in cache, so the whole matrix never exists.
"""

import torch
from checking import check, report

from tensorkiln import lang


@lang.operator
def attention(q, k, v, slopes, *, cap: float = 30.0):
    scale = int(q.shape[2]) ** -0.5

    @lang.stage
    def score(head, i, j):
        product = lang.sum(lambda d: q[head, i, d] * k[head, j, d])
        return cap * lang.tanh(product * (scale / cap)) - slopes[head] * abs((i - j).astype("int32"))

    @lang.stage
    def weight(head, i, j):
        return lang.exp(score[head, i, j] - lang.max(lambda other: score[head, i, other]))

    @lang.stage
    def mixed(head, i, d):
        return lang.sum(lambda j: weight[head, i, j] * v[head, j, d]) / lang.sum(lambda j: weight[head, i, j])

    return mixed


def eager(q, k, v, slopes, cap=30.0):
    positions = torch.arange(q.shape[1])
    scores = cap * torch.tanh(q @ k.mT * (q.shape[2] ** -0.5 / cap))
    return (scores - slopes[:, None, None] * (positions[:, None] - positions).abs()).softmax(-1) @ v


def inputs(heads=8, tokens=1024, width=64):
    torch.manual_seed(0)
    return (*torch.randn(3, heads, tokens, width), 2.0 ** -torch.arange(1, heads + 1))


def main():
    tensors = inputs()
    check("attention", attention(*tensors), eager(*tensors).numpy())
    report("8 heads of 1024 tokens", {"tensorkiln": lambda: attention(*tensors), "PyTorch": lambda: eager(*tensors)})


if __name__ == "__main__":
    main()
