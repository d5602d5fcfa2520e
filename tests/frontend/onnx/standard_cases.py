"""The ONNX standard's node tests, as the installed onnx package generates them."""

import warnings
from functools import cache, cached_property

import numpy as np
import onnx

from models import assert_same, load
from tensorkiln.core.errors import UnsupportedError


def _arrays(ports, values):
    arrays = (onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values)
    return dict(zip((port.name for port in ports), arrays, strict=True))


class StandardCase:
    def __init__(self, test):
        self.name, self.model, self._test = test.name, test.model, test
        self.opsets = tuple((opset.domain, opset.version) for opset in self.model.opset_import)
        self.is_random = "bernoulli" in self.name
        ((self._inputs, self._outputs),) = test.data_sets

    @property
    def is_on_tensors(self):
        return not any(isinstance(x, list) for x in (*self._inputs, *self._outputs))

    @cached_property
    def inputs(self):
        return _arrays(self.model.graph.input, self._inputs) if self.is_on_tensors else {}

    @cached_property
    def constants(self):
        """The inputs that must be fixed for the model to be accepted, or None if it is refused even so.

        Many tests pass shapes and axes as inputs. The first input is never fixed, or the case would fold away.
        """
        absent = {port.name: None for port, x in zip(self.model.graph.input, self._inputs, strict=True) if x is None}
        small = {name: x for name, x in list(self.inputs.items())[1:] if x.ndim <= 1 and x.size <= 16}
        for constants in (absent, small | absent):
            try:
                load(self.model, constants=constants)
            except UnsupportedError:
                continue
            return constants
        return None

    @property
    def feed(self):
        return {name: array for name, array in self.inputs.items() if name not in self.constants}

    def interpret(self):
        return load(self.model, constants=self.constants)(self.feed)

    def check(self, results):
        # The standard's random tests hold NumPy's draws, which it does not require. Ours must be the interpreter's.
        expected = self.interpret() if self.is_random else _arrays(self.model.graph.output, self._outputs)
        try:
            assert_same(results, expected.values(), self._test.rtol, max(self._test.atol, 1e-5))
        except AssertionError as error:
            error.add_note(f"in {self.name}")
            raise


@cache
def standard_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return [StandardCase(test) for test in collect_testcases(None)]
