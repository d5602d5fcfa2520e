import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.runtime.manifest import Manifest, Tensor
from tensorkiln.tools.samples import complete_inputs

DTYPES = {"input_ids": "i8", "attention_mask": "i8", "token_type_ids": "i8", "position_ids": "i4", "pixels": "f4"}
MANIFEST = Manifest(
    "net",
    "host",
    "sse2",
    (tk.Dim("seq", typical=8),),
    tuple(Tensor(name, np.dtype(dtype), (2, "seq")) for name, dtype in DTYPES.items()),
    (),
    "",
    "",
)


def test_samples_suit_their_names_and_have_typical_sizes():
    inputs = complete_inputs(MANIFEST, {})
    assert {name: (a.dtype, a.shape) for name, a in inputs.items()} == {n: (d, (2, 8)) for n, d in DTYPES.items()}
    assert inputs["attention_mask"].all() and not inputs["token_type_ids"].any()
    assert inputs["position_ids"][1].tolist() == list(range(8))
    assert inputs["input_ids"].std() > 0 and inputs["pixels"].std() > 0


def test_given_inputs_are_kept_and_set_the_dimensions():
    ids = np.ones((2, 5), "i8")
    inputs = complete_inputs(MANIFEST, {"input_ids": ids})
    assert inputs["input_ids"] is ids
    assert inputs["pixels"].shape == (2, 5)


@pytest.mark.parametrize("given", [{"ids": np.ones((2, 5), "i8")}, {"pixels": np.ones(5, "f4")}])
def test_given_inputs_are_checked(given):
    with pytest.raises(tk.InputError):
        complete_inputs(MANIFEST, given)
