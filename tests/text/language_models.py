"""Small language models with random weights, and a tokenizer with a token for each byte."""

import numpy as np
import tokenizers
import torch
import transformers

VOCABULARY, END = 258, 257
TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
)


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def random_decoder(kind, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 256, "eos_token_id": END}
    others = {"num_hidden_layers": 2, "max_position_embeddings": 600, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, **sizes | tokens | others | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def some_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(1, 256, count).tolist()


def assert_same_logits(session, reference, ends=(1, 6, 7, 300, 301), tolerance=1e-4):
    """By default past a chunk, and past the cache's first room."""
    tokens = some_tokens(ends[-1])
    with torch.no_grad():
        expected = reference(torch.tensor([tokens]))[0].numpy()
    for start, end in zip((0, *ends), ends, strict=False):
        np.testing.assert_allclose(session.feed(tokens[start:end]), expected[end - 1], atol=tolerance)


def greedy(model, tokens, count, **settings):
    return model.generate(torch.tensor([tokens]), max_new_tokens=count, **settings)[0, len(tokens) :].tolist()
