"""The standard `onnx.backend` interface. The module itself can be passed wherever a backend is expected."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, NodeProto, ValueInfoProto, defs, helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from tensorkiln.compiler.compile import compile
from tensorkiln.core.errors import InputError, TensorkilnError, UnsupportedError
from tensorkiln.frontend.onnx.registry import NEWEST_OPSET
from tensorkiln.frontend.source import import_model
from tensorkiln.runtime.model import Model

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_IMPORT_OPTIONS = ("shapes", "constants", "outputs")
_OPTIONS = (*_IMPORT_OPTIONS, "name", "target", "threads", "strict_math", "records")


def _among(names: Sequence[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """Callers of the interface, such as the standard's test runner, pass options that are meant for other backends."""
    return {name: options[name] for name in names if name in options}


class _Prepared(BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Mapping[str, ArrayLike] | Sequence[ArrayLike] | ArrayLike, **options: Any) -> tuple[Any, ...]:
        """Takes arrays by name, in order, or a single one. The result can be indexed by position and by name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            inputs = _by_name([tensor.name for tensor in self.model.inputs], arrays)
        results = self.model.run(inputs)
        return namedtupledict("Outputs", list(results))(*results.values())


def _by_name(names: Sequence[str], arrays: Sequence[Any]) -> dict[str, Any]:
    if len(arrays) != len(names):
        raise InputError(f"got {len(arrays)} inputs for {list(names)}")
    return dict(zip(names, arrays, strict=True))


class _Tensorkiln(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **options: Any) -> bool:
        """Whether the model imports. Nothing is compiled."""
        try:
            import_model(model, **_among(_IMPORT_OPTIONS, options))
        except TensorkilnError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **options: Any) -> _Prepared:
        """Compile the model, with the options of `tensorkiln.compile`."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"the device {device!r} is not implemented, only 'CPU'")
        return _Prepared(compile(model, **_among(_OPTIONS, options)))

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: object = None, **options: Any
    ) -> tuple[Any, ...]:
        """Run one operator, as of `opset_version` or else the newest. Its outputs' types are inferred."""
        given = inputs if isinstance(inputs, Mapping) else _by_name([name for name in node.input if name], inputs)
        feed = {name: np.asarray(array) for name, array in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feed.items()
        ]
        graph = helper.make_graph([node], "node", declared, [ValueInfoProto(name=name) for name in node.output if name])
        opset = options.get("opset_version", min(NEWEST_OPSET, defs.onnx_opset_version()))
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        # The node runs once, so what has to be known at compile time, such as a list of axes, can be.
        fixed = {} if cls.is_compatible(model) else feed
        prepared = cls.prepare(model, device, **options | {"constants": fixed})
        return prepared.run({} if fixed else feed)


is_compatible = _Tensorkiln.is_compatible
prepare = _Tensorkiln.prepare
run_model = _Tensorkiln.run_model
run_node = _Tensorkiln.run_node
supports_device = _Tensorkiln.supports_device
