"""Writes TFLite files, and runs them in LiteRT."""

import re
from dataclasses import dataclass, replace

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

OPTION_TABLES = {
    "Pool2D": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
    "Reducer": "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
    "Random": "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM",
    "Conv3D": "CONV_3D_TRANSPOSE",
    "L2Norm": "L2_NORMALIZATION",
    "SequenceRNN": "UNIDIRECTIONAL_SEQUENCE_RNN",
}
"""Where an operator's table does not have its own name."""
TABLES = {name.lower().removesuffix("optionst"): name[:-1] for name in vars(schema) if name.endswith("OptionsT")}
TABLES |= {
    kind.replace("_", "").lower(): f"{name}Options" for name, kinds in OPTION_TABLES.items() for kind in kinds.split()
}
ENUMERATIONS = {
    "padding": schema.Padding,
    "fused_activation_function": schema.ActivationFunctionType,
    "mode": schema.MirrorPadMode,
    "weights_format": schema.FullyConnectedOptionsWeightsFormat,
}


@dataclass(frozen=True, eq=False)
class Spec:
    """A tensor. Its elements are `values`, or are drawn from `span`, or from a span that suits its type."""

    dtype: str
    shape: tuple = ()
    scale: object = None
    zero: object = 0
    axis: int = 0
    span: tuple | None = None
    values: object = None
    role: str = "input"

    def drawn(self, random):
        if self.values is not None:
            return np.array(self.values, self.dtype.replace("int4", "int8"))
        if self.dtype == "bool":
            return random.random(self.shape) < 0.5
        if "float" in self.dtype:
            return np.asarray(random.uniform(*self.span or (-3, 3), self.shape), self.dtype)
        dtype = "int8" if self.dtype == "int4" else self.dtype
        whole = np.iinfo(dtype).min, np.iinfo(dtype).max
        low, high = self.span or (whole if np.dtype(dtype).itemsize <= 2 else (max(whole[0], -50), 50))
        return np.asarray(random.integers(low, high + 1, self.shape), dtype)

    def within(self, low, high):
        return replace(self, span=(low, high))

    @property
    def constant(self):
        return replace(self, role="constant")

    @property
    def variable(self):
        return replace(self, role="variable")


def plain(dtype):
    return lambda *shape: Spec(dtype, shape)


f32, i32, i64, flags = map(plain, ("float32", "int32", "int64", "bool"))


def given(values, dtype="int32"):
    """An input with these elements."""
    return Spec(dtype, np.shape(values), values=values)


def fixed(values, dtype="int32"):
    return given(values, dtype).constant


class Builder:
    """One subgraph. Tensors are their numbers in it."""

    def __init__(self, parent=None):
        self.model = parent.model if parent else schema.ModelT(3, [], [], None, [schema.BufferT()], signatureDefs=[])
        self.random = parent.random if parent else np.random.default_rng(0)
        self.number, self.subgraph = len(self.model.subgraphs), schema.SubGraphT([], [], [], [])
        self.model.subgraphs.append(self.subgraph)
        self.feed = {}

    def tensor(self, spec, name=None):
        """One that an operator computes."""
        name = name or f"t{len(self.subgraph.tensors)}"
        tensor = schema.TensorT(list(spec.shape), getattr(schema.TensorType, spec.dtype.upper()), 0, name)
        if spec.scale is not None:
            scales = np.atleast_1d(spec.scale).astype(np.float32)
            zeros = np.broadcast_to(spec.zero, scales.shape).astype(np.int64)
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=zeros, quantizedDimension=spec.axis
            )
        self.subgraph.tensors.append(tensor)
        return len(self.subgraph.tensors) - 1

    def add(self, spec, name=None, signature=None):
        """An input, a constant or a variable."""
        number = self.tensor(spec, name)
        tensor = self.subgraph.tensors[number]
        tensor.shapeSignature, tensor.isVariable = signature, spec.role == "variable"
        if spec.role == "input":
            self.subgraph.inputs.append(number)
            self.feed[tensor.name] = (
                spec.drawn(self.random) if spec.dtype not in ("resource", "string", "variant") else None
            )
        elif spec.role == "constant":
            data = np.frombuffer(spec.drawn(self.random).tobytes(), np.uint8)
            self.store(number, data[::2] & 15 | data[1::2] << 4 if spec.dtype == "int4" else data)
        return number

    def store(self, number, data):
        self.subgraph.tensors[number].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(np.frombuffer(data.tobytes(), np.uint8)))

    def op(self, kind, *inputs, out=None, custom_options=b"", intermediates=(), **options):
        """An input is a tensor, a Spec or None. The result is like the first, or is `out`, which may be a list."""
        numbers = [-1 if x is None else self.add(x) if isinstance(x, Spec) else x for x in inputs]
        specs = out if isinstance(out, list) else [out or self._like(numbers[0])]
        outputs, code = [self.tensor(spec) for spec in specs], getattr(schema.BuiltinOperator, kind, None)
        operator = schema.OperatorT(len(self.model.operatorCodes), numbers, outputs)
        operator.intermediates = [self.tensor(spec) for spec in intermediates]
        if code is None:
            code, operator.customOptions = schema.BuiltinOperator.CUSTOM, list(custom_options)
        elif options:
            table = TABLES[kind.replace("_", "").lower()]
            union = "builtinOptions" if hasattr(schema.BuiltinOptions, table) else "builtinOptions2"
            setattr(operator, f"{union}Type", getattr(getattr(schema, "B" + union[1:]), table))
            setattr(operator, union, getattr(schema, f"{table}T")(**dict(map(_field, options.items()))))
        self.model.operatorCodes.append(
            schema.OperatorCodeT(min(code, 127), kind, 2 if kind == "BROADCAST_TO" else 1, code)
        )
        self.subgraph.operators.append(operator)
        return outputs if isinstance(out, list) else outputs[0]

    def _like(self, number):
        tensor, names = self.subgraph.tensors[number], {n: name for name, n in vars(schema.TensorType).items()}
        levels = (tensor.quantization.scale, tensor.quantization.zeroPoint) if tensor.quantization else ()
        return Spec(names[tensor.type].lower(), (), *levels)

    def give(self, *outputs):
        self.subgraph.outputs += outputs
        return self

    def sign(self, key, inputs, outputs):
        maps = ([schema.TensorMapT(*pair) for pair in ports.items()] for ports in (inputs, outputs))
        self.model.signatureDefs.append(schema.SignatureDefT(*maps, key, self.number))

    def __bytes__(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def _field(option):
    name, setting = option
    camel = re.sub("_([a-z])", lambda letter: letter[1].upper(), name)
    return camel, getattr(ENUMERATIONS[name], setting) if name in ENUMERATIONS else setting


class LiteRT:
    """It keeps the model's variables from one call to the next."""

    def __init__(self, content, kernels="BUILTIN_REF"):
        self.engine = Interpreter(model_content=bytes(content), experimental_op_resolver_type=OpResolverType[kernels])
        self.engine.allocate_tensors()

    def __call__(self, feed):
        pairs = list(zip(self.engine.get_input_details(), feed.values(), strict=True))
        if any(tuple(port["shape"]) != array.shape for port, array in pairs):
            for port, array in pairs:
                self.engine.resize_tensor_input(port["index"], array.shape)
            self.engine.allocate_tensors()
        for port, array in pairs:
            self.engine.set_tensor(port["index"], array)
        self.engine.invoke()
        return [self.engine.get_tensor(port["index"]) for port in self.engine.get_output_details()]


def assert_agree(got, expected, steps=0, label=""):
    """Floats to 1e-5 of their peak, and integers exactly or to some steps."""
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in expected], label
    for ours, theirs in zip(got, expected, strict=True):
        tolerance = 1e-5 * np.abs(theirs).max(initial=0) if theirs.dtype.kind == "f" else steps
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 0, tolerance, err_msg=label)


def fresh_state(inputs):
    """For the inputs of a graph or of a model."""
    ports = inputs.items() if isinstance(inputs, dict) else ((port.name, port) for port in inputs)
    return {
        name: np.zeros(x.shape, getattr(x.dtype, "numpy", x.dtype)) for name, x in ports if name.startswith("past.")
    }


def stepped(run, feed, state):
    """The model's own outputs. The state is updated."""
    results = dict(run(feed | state))
    state.update({name: results.pop(name.replace("past.", "present.")) for name in state})
    return list(results.values())
