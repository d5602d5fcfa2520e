import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import tensorkiln as tk
from tensorkiln import text
from tensorkiln.cli import main
from tensorkiln.text.chat import render
from tensorkiln.text.decoder import Decoder
from tensorkiln.text.sampling import Sampling
from tensorkiln.text.tokenizer import Tokenizer
from text.language_models import END, assert_same_logits, byte_tokenizer, greedy, random_decoder, some_tokens


@pytest.fixture(scope="module")
def reference():
    model = random_decoder("llama")
    model.generation_config.suppress_tokens = [*range(94, 257)]  # What is left is printable ASCII, and the end.
    return model


@pytest.fixture(scope="module")
def saved(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    reference.save_pretrained(folder / "checkpoint")
    byte_tokenizer().save_pretrained(folder / "checkpoint")
    main_exit("generate", folder / "checkpoint", "-o", folder / "saved")
    return folder / "saved"


@pytest.fixture(scope="module")
def lm(saved):
    return text.load(saved, threads=1)


def main_exit(*arguments, status=0):
    with pytest.raises(SystemExit) as stopped:
        main([*map(str, arguments)])
    assert stopped.value.code == status


def answer(reference, messages, count, **settings):
    tokenizer = byte_tokenizer()
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(greedy(reference, tokens, count, **settings), skip_special_tokens=True)


def user(words):
    return {"role": "user", "content": words}


def test_sessions_run_at_once_and_give_the_logits_of_transformers(lm, reference):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: assert_same_logits(lm.session(), lambda x: reference(x).logits), range(3)))


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.5}])
def test_a_conversation_is_that_of_transformers_and_reads_each_turn_once(lm, reference, settings):
    session, messages = lm.session(), []
    for words in ("Why is the sky blue?", "Më?"):
        messages.append(user(words))
        said = "".join(session.generate(words, max_tokens=12, **settings))
        assert said == answer(reference, messages, 12, **settings)
        messages.append({"role": "assistant", "content": said})
    assert session.usage.prompt_tokens <= len("..user:Më?..assistant:".encode()) + 1


def test_the_models_own_stop_token_ends_the_text(lm, reference):
    runs = ((tokens, greedy(reference, tokens, 40)) for tokens in (some_tokens(4, seed) for seed in range(100)))
    prompt, expected = next(run for run in runs if END in run[1])
    session = lm.session()
    list(session.generate(prompt))
    assert session.tokens == (*prompt, *expected[:-1])


def test_a_seed_repeats_a_sample(lm):
    first, again, other = ("".join(lm.generate("Hi", max_tokens=20, temperature=1, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.7), (6, 0.8)])
def test_samples_have_the_distribution_of_transformers(top_k, top_p):

    random = np.random.default_rng(0)
    logits = random.normal(size=12).astype(np.float32)
    scores = transformers.TopKLogitsWarper(top_k or 12)(None, torch.tensor(logits[None] / 0.8))
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    shares = np.bincount([Sampling(0.8, top_k, top_p).choose(logits, [], random) for _ in range(4000)], None, 12) / 4000
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert not shares[expected == 0].any()


def test_characters_that_span_tokens_stream_whole():
    tokenizer = Tokenizer(byte_tokenizer().backend_tokenizer.to_str().encode())
    tokens = tokenizer.encode("aé日🙂🙂", adds_special_tokens=False)
    assert list(tokenizer.stream(tokens[:-1])) == [*"aé日🙂"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.feed([]), "the prompt is empty"),
        (lambda s: s.generate(""), "the prompt is empty"),
        (lambda s: s.feed([1, 258]), "the token 258 is out of range: the model has 0 to 257"),
        (lambda s: s.feed([-1]), "the token -1 is out of range"),
        (lambda s: s.feed([1.5]), "a flat sequence of ints"),
        (lambda s: s.feed([1] * 599), "the context is full: it holds 600 tokens, and this needs 601"),
        (lambda s: s.generate("a" * 600), "the context is full"),
        (lambda s: s.generate("a\udc80"), "not valid Unicode"),
        (lambda s: s.generate([{"content": "a"}]), "a role and a content"),
        (lambda s: s.generate("a", temperature=-1), "temperature must be"),
        (lambda s: s.generate("a", max_tokens=1.5), "max_tokens must be"),
        (lambda s: s.generate("a", language="en"), "no language 'en'"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(lm, call, message):
    session = lm.session()
    session.feed([1, 2])
    with pytest.raises(tk.InputError, match=message):
        call(session)
    np.testing.assert_allclose(session.feed([3]), lm.session().feed([1, 2, 3]), atol=1e-5)


def test_an_interrupted_feed_adds_nothing(lm, monkeypatch):
    def interrupted(self, cache, past, tokens, step=Decoder.step):
        logits = step(self, cache, past, tokens)
        if past > 100:
            raise KeyboardInterrupt
        return logits

    session = lm.session()
    session.feed([1, 2])
    monkeypatch.setattr(Decoder, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        session.feed(some_tokens(300))
    np.testing.assert_allclose(session.feed([3]), lm.session().feed([1, 2, 3]), atol=1e-5)


def test_an_answer_that_was_left_joins_the_conversation_and_cannot_go_on(lm, reference):
    session = lm.session()
    said = next(left := session.generate("Hi"))
    messages = [user("Hi"), {"role": "assistant", "content": said}, user("Go on")]
    assert "".join(session.generate("Go on", max_tokens=5)) == answer(reference, messages, 5)
    with pytest.raises(tk.RunError, match="another prompt"):
        next(left)


def test_the_command_prints_the_text_and_its_speed_without_pytorch(saved, reference):
    program = "import sys; sys.modules.update(torch=None, transformers=None, onnx=None); import tensorkiln.__main__"
    command = [sys.executable, "-c", program, "generate", saved, "Hi", "--max-tokens", "5"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == answer(reference, [user("Hi")], 5) + "\n"
    assert "tokens a second" in done.stderr


def test_a_save_keeps_the_users_files_and_refuses_other_folders(lm, tmp_path):
    lm.save(tmp_path / "lm")
    (tmp_path / "lm/decoder/notes").write_text("mine")
    lm.save(tmp_path / "lm")
    assert (tmp_path / "lm/decoder/notes").read_text() == "mine"
    with pytest.raises(tk.BundleError, match="neither empty nor a saved language model"):
        lm.save(tmp_path)

    file = tmp_path / "lm/text.json"
    settings = json.loads(file.read_text())
    file.write_text(json.dumps(settings | {"version": 2}))
    with pytest.raises(tk.BundleError, match="version 2, newer than 1"):
        text.load(tmp_path / "lm")
    file.write_text(json.dumps(settings | {"has_tokenizer": False}))
    with pytest.raises(tk.InputError, match="has no tokenizer"):
        text.load(tmp_path / "lm").generate("Hi")


def test_a_model_that_is_no_decoder_gets_one_line(tmp_path, capsys):
    config = transformers.BertConfig(hidden_size=8, num_attention_heads=1, num_hidden_layers=1, vocab_size=9)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    main_exit("generate", tmp_path, "Hi", status=1)
    assert capsys.readouterr().err.endswith("error: BertForMaskedLM is not a decoder of text, so it cannot generate\n")


def test_the_c_example_generates_the_same_tokens(saved, lm, tmp_path):
    source, bundle, prompt = Path(__file__).parents[2] / "examples/generate.c", saved / "decoder", some_tokens(270)
    flags = ["-Wall", "-Werror", f"-I{bundle}", f"-L{bundle}", "-ldecoder", f"-Wl,-rpath,{bundle}"]
    subprocess.run(["gcc", source, *flags, "-o", tmp_path / "generate"], check=True)
    printed = subprocess.check_output([tmp_path / "generate", bundle / "decoder.weights", "6", *map(str, prompt)])
    session, tokens = lm.session(), [*map(int, printed.split())]
    assert len(tokens) == 6
    assert [session.feed(fed).argmax() for fed in (prompt, *([token] for token in tokens[:-1]))] == tokens


def test_a_template_is_told_that_there_are_no_tools():
    assert render("{{ tools is none }} {{ documents is none }}", [], {}) == "True True"


def test_an_answer_that_was_never_started_stays_out_of_the_conversation(lm):
    session, other = lm.session(), lm.session()
    abandoned = session.generate("a", max_tokens=2)
    for each in (session, other):
        "".join(each.generate("b", max_tokens=2))
    with pytest.raises(tk.RunError):
        next(abandoned)
    for each in (session, other):
        "".join(each.generate("c", max_tokens=2))
    assert session.tokens == other.tokens
