"""Operators that the Ascend tests share, each with its meaning in NumPy."""

import importlib
import math
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np

from tensorkiln import lang

erf = np.vectorize(math.erf, otypes=[float])


@lang.operator
def dispersion(x, *, alpha: float = 2.0):
    return lang.stage(lambda *i: alpha * x[i] + lang.sqrt(x[i]), shape=x.shape)


@lang.operator
def rms_norm(x, gain):
    scale = lang.stage(lambda i: 1 / lang.sqrt(lang.sum(lambda j: x[i, j] ** 2) / x.shape[1] + 1e-5))
    return lang.stage(lambda i, j: x[i, j] * scale[i] * gain[j])


def rms_norm_in_numpy(x, gain):
    return x / np.sqrt((x * x).sum(1, keepdims=True) / max(x.shape[1], 1) + 1e-5) * gain


@lang.operator
def softmax(x):
    weight = lang.stage(lambda i, j: lang.exp(x[i, j] - lang.max(lambda k: x[i, k])))
    return lang.stage(lambda i, j: weight[i, j] / lang.sum(lambda k: weight[i, k]))


def softmax_in_numpy(x, axis=-1):
    weight = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weight / weight.sum(axis, keepdims=True)


@lang.operator
def dense(x, w, bias):
    linear = lang.stage(lambda i, j: lang.sum(lambda k: x[i, k] * w[k, j]) + bias[j])
    return lang.stage(lambda i, j: linear[i, j] * (1 + lang.erf(linear[i, j] * 0.5**0.5)) / 2)


def dense_in_numpy(x, w, bias):
    linear = x @ w + bias
    return linear * (1 + erf(linear * 0.5**0.5)) / 2


def _example(name):
    """The examples import each other by their bare names."""
    with patch.object(sys, "path", [str(Path(__file__).parents[2] / "examples"), *sys.path]):
        return getattr(importlib.import_module(name), name)


attention = _example("attention")


def attention_in_numpy(q, k, v, slopes):
    distance = np.abs(np.arange(q.shape[1])[:, None] - np.arange(k.shape[1]))
    scores = 30 * np.tanh(q @ k.mT * (q.shape[2] ** -0.5 / 30))
    return softmax_in_numpy(scores - slopes[:, None, None] * distance) @ v
