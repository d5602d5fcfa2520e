"""ONNX decoders, with the interfaces that optimum and onnxruntime-genai give them."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper

import tensorkiln as tk
from tensorkiln import text
from text.language_models import VOCABULARY, assert_same_logits

_DECODER = """
<ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]>
decoder (int64[b, t] attention_mask, int64[b, s] input_ids, int64[b, s] position_ids,
         float[b, 1, p, d] "past_key_values.0.key", float[b, 1, p, d] "past_key_values.0.value")
     => (float[b, s, 258] logits, float[b, 1, t, d] "present.0.key", float[b, 1, t, d] "present.0.value") {
    words = Gather(embedding, input_ids)
    places = Gather(positions, position_ids)
    x = Add(words, places)
    k = MatMul(x, to_key)
    v = MatMul(x, to_value)
    one = Constant<value = int64[1] {1}>()
    length = ReduceSum<keepdims = 0>(attention_mask, one)
    last = Sub(length, one)
    lengths = Cast<to = 6>(last)
    shape = Shape<start = 1>(attention_mask)
    size = Squeeze(shape)
    total = Cast<to = 6>(size)
    y, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
        x, k, v, "past_key_values.0.key", "past_key_values.0.value", lengths, total)
    product = MatMul(y, head)
    logits = Add(product, bias)
}
"""
_WEIGHTS = {
    "embedding": (VOCABULARY, 32),
    "positions": (400, 32),
    "to_key": (32, 16),
    "to_value": (32, 16),
    "head": (32, VOCABULARY),
    "bias": (VOCABULARY,),
}


def export(tmp_path, source=_DECODER):
    model, random = onnx.parser.parse_model(source), np.random.default_rng(0)
    for name, shape in _WEIGHTS.items():
        model.graph.initializer.append(numpy_helper.from_array(random.normal(0, 0.3, shape).astype(np.float32), name))
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="net.onnx.data")
    config = {"context_length": 400, "decoder": {"filename": "net.onnx", "head_size": 16}}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": config}))


def test_an_export_is_given_its_mask_its_positions_and_its_empty_caches(tmp_path):
    export(tmp_path)

    def reference(tokens):
        ids, empty = tokens.numpy(), np.zeros((1, 1, 0, 16), np.float32)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        inputs |= {"past_key_values.0.key": empty, "past_key_values.0.value": empty}
        return torch.tensor(onnxruntime.InferenceSession(tmp_path / "net.onnx").run(["logits"], inputs)[0])

    lm = text.compile(tmp_path, threads=1)
    assert lm.context == 400
    assert_same_logits(lm.session(), reference)


def test_an_export_without_a_cache_is_refused(tmp_path):
    model = onnx.parser.parse_model('<opset_import: ["" : 18]> g (float[2] x) => (float[2] y) { y = Relu(x) }')
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(tk.ModelError, match="is not a decoder with a cache"):
        text.compile(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("int64[b, s] input_ids", "int64[b, 1] input_ids", "takes one token at a time"),
        ("x = Add(words, places)", "m = Softmax<axis = 1>(words) x = Add(m, places)", "has no causal mask"),
    ],
)
def test_an_export_that_cannot_read_a_prompt_is_refused(tmp_path, old, new, message):
    export(tmp_path, _DECODER.replace(old, new))
    with pytest.raises(tk.UnsupportedError, match=message):
        text.compile(tmp_path, threads=1)


def test_the_context_ends_where_the_rotary_frequencies_change(tmp_path):
    export(tmp_path)
    config = {"original_max_position_embeddings": 64, "rope_scaling": {"type": "longrope"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert text.compile(tmp_path, threads=1).context == 64
