"""Small ONNX models, and the one place that decides what runs them."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

from tensorkiln.frontend.source import import_model
from tensorkiln.graph.interpreter import interpret
from tensorkiln.graph.verify import verify

_BYTE_PRODUCTS = ("MatMulInteger", "QLinearMatMul", "QLinearConv", "QGemm", "DynamicQuantizeLSTM")


def load(source, **options):
    """A function from inputs to outputs, both by name. It takes the options of `tensorkiln.compile`."""
    graph = import_model(source, **options)
    verify(graph)
    return lambda feed: interpret(graph, feed)


def parse(text, opset=17, **initializers):
    """A model from a graph in ONNX's text syntax."""
    return with_graph(onnx.parser.parse_graph("main " + text), opset, initializers)


def with_graph(graph, opset, initializers):
    graph.initializer.extend(numpy_helper.from_array(np.asarray(data), name) for name, data in initializers.items())
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=max(4, helper.find_min_ir_version_for(opsets)))


def one_node(op_type, inputs, constants=(), opset=19, outputs=1, symbolic=(), **attributes):
    """A model of one node, and its feed.

    The constants follow the inputs, with None for one that is left out. `symbolic` lists axes of the first input.
    """
    feed = {f"x{n}": array for n, array in enumerate(inputs)}
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [f"n{axis}" if name == "x0" and axis in symbolic else size for axis, size in enumerate(array.shape)],
        )
        for name, array in feed.items()
    ]
    names = ["" if data is None else f"c{n}" for n, data in enumerate(constants)]
    node = helper.make_node(op_type, [*feed, *names], [f"y{n}" for n in range(outputs)], **attributes)
    graph = helper.make_graph([node], "main", declared, [onnx.ValueInfoProto(name=name) for name in node.output])
    return with_graph(graph, opset, {name: data for name, data in zip(names, constants, strict=True) if name}), feed


def onnxruntime_outputs(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Its 8-bit products saturate on x86 CPUs without VNNI, unless this entry has an extended rewrite change them.
    levels = onnxruntime.GraphOptimizationLevel
    has_products = any(node.op_type in _BYTE_PRODUCTS for node in model.graph.node)
    options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED if has_products else levels.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_same(results, expected, rtol=1e-4, atol=1e-5):
    for result, wanted in zip(results.values(), expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if "float" in wanted.dtype.name:
            # An oracle rounds after each step, where a 16-bit result here is rounded once.
            step = {"float16": 2**-9, "bfloat16": 2**-6}.get(wanted.dtype.name, 0)
            np.testing.assert_allclose(result.astype(float), wanted.astype(float), max(rtol, step), max(atol, step / 2))
        else:
            np.testing.assert_array_equal(result, wanted)


def assert_agrees(model, *feeds, oracle=onnxruntime_outputs):
    """Loaded once, the model gives the oracle's results for every feed."""
    run = load(model)
    for feed in feeds:
        assert_same(run(feed), oracle(model, feed))


def normal(*shape, seed=0):
    return np.asarray(np.random.RandomState(seed).standard_normal(shape), np.float32)


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def grouped_attention_with_cache(dtype=np.float32):
    """GroupQueryAttention as onnxruntime-genai writes it: the total length is that of a mask."""
    element = {np.float32: "float", np.float16: "float16"}[dtype]
    caches = f"{element}[b,2,p,d] past_key, {element}[b,2,p,d] past_value"
    model = parse(
        f"""({element}[b,s,128] x, int32[b] last, bool[total] mask, {caches})
        => ({element}[b,s,64] y, {element}[b,2,?,d] present_key, {element}[b,2,?,d] present_value) {{
            size = Size(mask)
            length = Cast<to=6>(size)
            y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
                x, "", "", past_key, past_value, last, length)
        }}"""
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model
