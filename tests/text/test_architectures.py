import numpy as np
import pytest
import soundfile
import torch
import transformers

import tensorkiln as tk
from tensorkiln import text
from tensorkiln.text.audio import as_samples
from text.language_models import END, VOCABULARY, assert_same_logits, byte_tokenizer, random_decoder

_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 4, "long_factor": [9.0] * 4}
DECODERS = {
    "gemma2": {"head_dim": 8, "sliding_window": 8},
    "gpt2": {},
    "phi3": {"original_max_position_embeddings": 400, "rope_parameters": _LONG_ROPE},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder_gives_the_logits_of_transformers(kind):
    model = random_decoder(kind, **DECODERS[kind])
    assert_same_logits(text.compile(model, threads=1).session(), lambda x: model(x).logits)


@pytest.mark.slow
def test_half_precision_has_a_cache_of_halves_and_leaves_the_users_model_as_it_is():
    model = random_decoder("llama", num_hidden_layers=1).to(torch.bfloat16).train()
    lm = text.compile(model, precision="half", threads=1)
    assert (model.dtype, model.training) == (torch.bfloat16, True)
    assert lm._parts.decoder.inputs[1].dtype == np.float16
    assert_same_logits(lm.session(), lambda x: model.float()(x).logits, tolerance=0.02)


def test_a_recurrent_model_is_refused():
    with pytest.raises(tk.UnsupportedError, match="a state other than keys and values"):
        text.compile(random_decoder("mamba"))


@pytest.mark.slow
def test_t5_reads_text(tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "vocab_size": VOCABULARY}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=END)
    model, tokenizer = transformers.T5ForConditionalGeneration(config).eval(), byte_tokenizer()
    text.compile(model, tokenizer=tokenizer).save(tmp_path)
    lm, source = text.load(tmp_path, threads=1), tokenizer("A source", return_tensors="pt").input_ids
    assert_same_logits(lm.session("A source"), lambda x: model(source, decoder_input_ids=x).logits, ends=(1, 40, 41))
    list((session := lm.session()).generate("A source", max_tokens=5))
    assert [*session.tokens] == model.generate(source, max_new_tokens=5)[0].tolist()


@pytest.mark.slow
def test_whisper_reads_samples():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "decoder_start_token_id": 256, "eos_token_id": END}
    config = transformers.WhisperConfig(
        **halves, **tokens, d_model=16, vocab_size=VOCABULARY, init_std=0.2, begin_suppress_tokens=[END]
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    lm = text.compile(model, tokenizer=byte_tokenizer(), threads=1)
    sound = np.random.default_rng(0).uniform(-1, 1, 40_000).astype(np.float32)
    features = transformers.WhisperFeatureExtractor()(sound, sampling_rate=16_000, return_tensors="pt").input_features
    assert_same_logits(lm.session(sound), lambda x: model(features, decoder_input_ids=x).logits, (1, 4, 5), 1e-3)


def test_a_sound_file_is_mixed_down_and_resampled(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a.wav", np.outer(tone(44_100), [0.8, 0.2]), 44_100, "PCM_24")
    np.testing.assert_allclose(as_samples(tmp_path / "a.wav", 16_000)[200:-200], tone(16_000)[200:-200] / 2, atol=1e-4)
    (tmp_path / "b.wav").write_text("no sound")
    with pytest.raises(tk.InputError, match="cannot read the sound file"):
        as_samples(tmp_path / "b.wav", 16_000)
