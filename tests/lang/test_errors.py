import math
import re

import numpy as np
import pytest

import tensorkiln as tk
from lang.definitions import matmul
from tensorkiln import lang


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (lambda x: lang.stage(lambda i: x[i - 1]), "reads axis 0 of x from -1"),
        (lambda x: lang.stage(lambda i: x[i, 0]), "x has 1 axes, and is read with 2 indices"),
        (lambda x: lang.stage(lambda i: x[i] if x[i] > 0 else 0), "write lang.select for `if`"),
        (lambda x: lang.stage(lambda i: math.sqrt(x[i])), "lang's functions for those of math"),
        (lambda x: lang.stage(lambda i: x[x[i]]), "an index of x is float32"),
        (lambda x: lang.stage(lambda i: x), "a formula holds numbers, indices and elements"),
        (lambda x: lang.stage(lambda i, j: x[i]), "no read tells the size of axis 1 of stage"),
        (lambda x: lang.stage(lambda i: lang.sum(lambda r: x[i + r])), "no read tells the range of r in a sum"),
        (lambda x: lang.stage(lambda *i: x[i]), "takes *i, so it needs a shape="),
        (lambda x: lang.stage(lambda i: x[i].astype("uint8") + 300), "300 does not fit uint8"),
        (lambda x: lang.stage(lambda i: x[i] + (i + 2**70)), "an int of 71 bits fits no integer type"),
        (lambda x: lang.extend(x, "mirror"), "one of constant, edge, reflect, wrap"),
        (lambda x: x[0], "must be an input or a stage"),
    ],
)
def test_a_faulty_definition_is_explained(definition, message):
    with pytest.raises(tk.ModelError, match=re.escape(message)):
        lang.operator(definition)(np.ones(4, np.float32))


def test_inputs_that_do_not_fit_are_refused_before_the_kernel_runs():
    ones = np.ones((2, 3), np.float32)
    with pytest.raises(tk.InputError, match=r"'b' must be float32\[a_dim1, b_dim1\] with a_dim1=3"):
        matmul(ones, ones)
    with pytest.raises(tk.InputError, match="missing a required argument: 'b'"):
        matmul(ones)
    with pytest.raises(tk.InputError, match="cannot take an array of complex"):
        matmul(ones, ones.astype(complex))
    with pytest.raises(tk.InputError, match="b is not optional"):
        matmul(ones, None)
    with pytest.raises(tk.InputError, match="out must be an array or a tuple of arrays, not a list"):
        matmul(ones, ones.T, out=[np.empty((2, 2), np.float32)])
    third = lang.operator(lambda x: lang.stage(lambda: x[2] + x[1]))
    assert third(np.arange(3)) == 3
    with pytest.raises(tk.InputError, match="reads axis 0 of x from 2 to 2"):
        third(np.arange(2))


def test_a_formula_needs_an_operator_around_it():
    with pytest.raises(tk.ModelError, match=re.escape("inside a function decorated with lang.operator")):
        lang.stage(lambda i: i, shape=(3,))
    with pytest.raises(tk.ModelError, match="alpha has a default, so it must be an attribute"):
        lang.operator(lambda x, alpha=1.0: x)
