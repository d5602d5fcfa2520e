"""Small whole models, with the structures that converters write."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from frontend.tflite.builder import Builder, Spec, f32, fixed, flags, given, i32
from frontend.tflite.cases import bias_for, levels, sliding, weights

RESOURCE, LIST = Spec("resource"), Spec("variant")


def layer(builder, kind, x, spec, filters, out, **options):
    channels = filters.shape[3 if kind == "DEPTHWISE_CONV_2D" else 0]
    return builder.op(kind, x, filters, bias_for(spec, filters, channels), out=out, **options)


def classifier(dtype="int8"):
    """A convolution, a separable one beside it, and a head. Its batch is dynamic."""
    b, image, hidden = Builder(), levels(dtype, 0.02, 1, 12, 12, 3), levels(dtype, 0.03, zero=-128)
    x = b.op("PAD", b.add(image, "image", [-1, 12, 12, 3]), fixed([[0, 0], [1, 1], [1, 1], [0, 0]]))
    x = layer(b, "CONV_2D", x, image, weights(dtype, 16, 3, 3, 3, axis=0), hidden, **sliding("VALID", 1, 1, "RELU"))
    x = b.op("MAX_POOL_2D", x, filter_height=2, filter_width=2, **sliding("VALID", 2, 2))
    filters = weights(dtype, 1, 3, 3, 16, axis=3)
    y = layer(b, "DEPTHWISE_CONV_2D", x, hidden, filters, hidden, depth_multiplier=1, **sliding("SAME", 1, 1, "RELU6"))
    y = layer(b, "CONV_2D", y, hidden, weights(dtype, 16, 3, 3, 16, axis=0), levels(dtype, 0.08), **sliding("SAME"))
    x = b.op("MEAN", b.op("ADD", x, y, out=levels(dtype, 0.09)), fixed([1, 2]), keep_dims=False)
    x = layer(
        b, "FULLY_CONNECTED", x, levels(dtype, 0.09), weights(dtype, 5, 16), levels(dtype, 0.04), keep_num_dims=False
    )
    return b.give(x)


def separable():
    """Pointwise layers that each feed a window: of whole words or not, with a stride and a swish, and a pool."""
    b, hidden = Builder(), levels("int8", 0.05, zero=-100)
    spec = levels("int8", 0.02, 2, 9, 14, 8)
    x, inputs = b.add(spec, "image"), 8
    for outputs, stride in ((22, 1), (40, 2), (24, None)):
        x = layer(b, "CONV_2D", x, spec, weights("int8", outputs, 1, 1, inputs, axis=0), hidden, **sliding("SAME"))
        spec, inputs, filters = hidden, outputs, weights("int8", 1, 3, 3, outputs, axis=3)
        if stride == 2:
            gate = b.op("LOGISTIC", x, out=levels("int8", 1 / 256, zero=-128))
            x = b.op("MUL", x, gate, out=hidden, fused_activation_function="NONE")
        if stride:
            window = sliding("SAME", stride, stride)
            x = layer(b, "DEPTHWISE_CONV_2D", x, hidden, filters, hidden, depth_multiplier=1, **window)
    return b.give(b.op("MAX_POOL_2D", x, filter_height=2, filter_width=2, **sliding("SAME")))


def handle(builder, name):
    return builder.op("VAR_HANDLE", out=RESOURCE, container="", shared_name=name)


def with_variables(**first_values):
    main = Builder()
    setup = Builder(main)
    for name, spec in first_values.items():
        setup.op("ASSIGN_VARIABLE", handle(setup, name), spec, out=[])
    main.op("CALL_ONCE", out=[], init_subgraph_index=setup.number)
    return main


def wake_word():
    """Two streaming convolutions, each of which keeps its last inputs in a variable."""
    frame, hidden = levels("int8", 0.1, 1, 1, 1, 8, zero=-128), levels("int8", 0.05, zero=-128)

    def silence(spec, length):
        return Spec("int8", (1, length, 1, 8), spec.scale, -128, span=(-128, -128)).constant

    b = with_variables(first=silence(frame, 2), second=silence(hidden, 4))
    x = b.add(frame, "audio")
    for name, spec, length in (("first", frame, 3), ("second", hidden, 5)):
        variable = handle(b, name)
        window = b.op("CONCATENATION", b.op("READ_VARIABLE", variable, out=silence(spec, length - 1)), x, axis=1)
        b.op("ASSIGN_VARIABLE", variable, b.op("SLICE", window, fixed([0, 1, 0, 0]), fixed([-1] * 4)), out=[])
        x = layer(b, "CONV_2D", window, spec, weights("int8", 8, length, 1, 8, axis=0), hidden, **sliding("VALID"))
    return b.give(x)


def while_loop(main, operands, specs, test, step):
    """`test` and `step` get a builder and its inputs."""
    condition, body = Builder(main), Builder(main)
    condition.give(test(condition, *map(condition.add, specs)))
    body.give(*step(body, *map(body.add, specs)))
    return main.op(
        "WHILE", *operands, out=list(specs), cond_subgraph_index=condition.number, body_subgraph_index=body.number
    )


def counting_loop():
    """It also counts all its passes, in a variable."""
    main = with_variables(passes=fixed(100))

    def step(b, count, x, limit):
        variable = handle(b, "passes")
        b.op("ASSIGN_VARIABLE", variable, b.op("ADD", b.op("READ_VARIABLE", variable, out=i32()), fixed(1)), out=[])
        return b.op("ADD", count, fixed(1)), b.op("TANH", b.op("FULLY_CONNECTED", x, f32(3, 3).constant, None)), limit

    def test(b, count, _, limit):
        return b.op("LESS", count, limit, out=flags())

    count, x, _ = while_loop(main, (fixed(0), f32(2, 3), given(4)), (i32(), f32(2, 3), i32()), test, step)
    return main.give(count, x, main.op("READ_VARIABLE", handle(main, "passes"), out=i32()))


def growing_loop():
    """It ends when the data says so, and its tensor grows."""

    def test(b, x):
        return b.op("LESS", b.op("SUM", x, fixed([0]), keep_dims=False), fixed(99, "float32"), out=flags())

    def step(b, x):
        return [b.op("CONCATENATION", x, b.op("ADD", x, x), axis=0)]

    main = Builder()
    return main.give(*while_loop(main, [f32(2).within(1, 2)], [f32(2)], test, step))


def branching(then="NEG", otherwise="ABS"):
    main = with_variables(last=fixed([1.5, -2], "float32"))
    sides = Builder(main), Builder(main)
    for side, kind in zip(sides, (then, otherwise), strict=True):
        variable, x = side.add(RESOURCE), side.add(f32(2))
        side.give(side.op("ADD", side.op("READ_VARIABLE", variable, out=f32(2)), x))
        side.op("ASSIGN_VARIABLE", variable, side.op(kind, x), out=[])
    numbers = {"then_subgraph_index": sides[0].number, "else_subgraph_index": sides[1].number}
    return main.give(
        main.op("IF", main.add(flags(1), "flag"), handle(main, "last"), main.add(f32(2), "x"), out=f32(2), **numbers)
    )


def running_sums(prefix="Flex"):
    """A loop over one tensor list that fills another, as Keras writes for a dynamic batch."""

    def step(b, count, total, source, sums):
        total = b.op("ADD", total, b.op(f"{prefix}TensorListGetItem", source, count, fixed([-1]), out=f32()))
        return b.op("ADD", count, fixed(1)), total, source, b.op(f"{prefix}TensorListSetItem", sums, count, total)

    def test(b, count, *_):
        return b.op("LESS", count, fixed(4), out=flags())

    main = Builder()
    x = main.add(f32(4, 1), "x", [4, -1])
    source = main.op(f"{prefix}TensorListFromTensor", x, fixed([-1]), out=LIST)
    empty = main.op(f"{prefix}TensorListReserve", fixed([-1]), fixed(4), out=LIST)
    first = fixed(0), main.op("ZEROS_LIKE", main.op("GATHER", x, fixed(0), axis=0)), source, empty
    *_, sums = while_loop(main, first, (i32(), f32(1), LIST, LIST), test, step)
    return main.give(main.op(f"{prefix}TensorListStack", sums, fixed([-1]), out=f32()))


def two_signatures():
    main = Builder()
    x, y = main.add(f32(3), "serving_default_z:0"), main.add(f32(3), "serving_default_a:0")
    less, more = main.op("SUB", x, y), main.op("ADD", x, y)
    main.give(less, more).sign("serving_default", {"a": y, "z": x}, {"b": more, "y": less})
    other = Builder(main)
    x = other.add(f32(2))
    other.give(result := other.op("NEG", x)).sign("negate", {"x": x}, {"negated": result})
    return main


def sparse(blocks):
    """Float16 weights `[4, 6]` in compressed rows, of single elements or of blocks `[2, 3]`."""
    b = Builder()
    number, dense = b.tensor(Spec("float16", (4, 6))), schema.DimensionMetadataT
    segments, indices = ([0, 2, 3], [0, 1, 1]) if blocks else ([0, 2, 2, 3, 6], [0, 5, 2, 1, 3, 4])
    rows = dense(1, 0, 1, schema.Int32VectorT(segments), 3, schema.Uint8VectorT(indices))
    axes = [dense(0, 2), rows, dense(0, 2), dense(0, 3)] if blocks else [dense(0, 4), rows]
    b.subgraph.tensors[number].sparsity = schema.SparsityParametersT(
        list(range(len(axes))), [0, 1] if blocks else None, axes
    )
    b.store(number, np.arange(1, 19 if blocks else 7, dtype=np.float16))
    matrix = b.op("DEQUANTIZE", b.op("DENSIFY", number), out=f32())
    return b.give(b.op("FULLY_CONNECTED", f32(2, 6), matrix, None, keep_num_dims=False))
