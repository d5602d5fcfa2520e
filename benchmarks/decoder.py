"""distilgpt2 with a key-value cache: the time for a token and the perplexity, for each type of weights.

The text is the start of the Python manual's page on the `import` statement, which comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np
from turns import rounds_of

import tensorkiln as tk
from models import Benchmark, Feed

NAME = "distilbert/distilgpt2"
LAYERS, HEADS, WIDTH = 6, 12, 64
PAST = [f"past{number}" for number in range(2 * LAYERS)]
STATE = {name: name.replace("past", "present") for name in PAST}
PROMPT, NEW_TOKENS, SCORED_TOKENS = 32, 32, 1000


def export(path: Path, feed: Feed) -> None:
    import torch
    import transformers

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = transformers.AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="eager")

        def forward(self, ids: Any, past: list[Any]) -> Any:
            """Spelled out, so that the export does not depend on how a release of transformers keeps its cache."""
            body, before, count = self.inner.transformer, past[0].shape[2], ids.shape[1]
            positions = torch.arange(count) + before
            mask = torch.where(torch.arange(before + count) <= positions[:, None], 0.0, -1e9)
            x, present = body.wte(ids) + body.wpe(positions), []
            for number, block in enumerate(body.h):
                parts = block.attn.c_attn(block.ln_1(x)).split(HEADS * WIDTH, -1)
                q, k, v = (part.reshape(1, count, HEADS, WIDTH).transpose(1, 2) for part in parts)
                present += [torch.cat([past[2 * number], k], 2), torch.cat([past[2 * number + 1], v], 2)]
                mixed = (q @ present[-2].mT * WIDTH**-0.5 + mask).softmax(-1) @ present[-1]
                x = x + block.attn.c_proj(mixed.transpose(1, 2).reshape(1, count, -1))
                x = x + block.mlp(block.ln_2(x))
            return self.inner.lm_head(body.ln_f(x)), *present

    count, before = torch.export.Dim("count", max=1024), torch.export.Dim("before", max=1024)
    example = torch.ones(1, 3, dtype=torch.int64), [torch.zeros(1, HEADS, 5, WIDTH) for _ in PAST]
    names = {"input_names": ["ids", *PAST], "output_names": ["logits", *STATE.values()]}
    sizes = {1: count}, [{2: before}] * len(PAST)
    torch.onnx.export(Step().eval(), example, path, dynamic_shapes=sizes, external_data=False, verbose=False, **names)


def start(ids: np.ndarray) -> Feed:
    return {"ids": ids[None]} | dict.fromkeys(PAST, np.zeros((1, HEADS, 0, WIDTH), np.float32))


def generate(run: Any, results: Feed) -> None:
    for _ in range(NEW_TOKENS):
        token = results["logits"][:, -1:].argmax(-1)
        results = run({"ids": token} | {past: results[present] for past, present in STATE.items()})


def perplexity(logits: np.ndarray, ids: np.ndarray) -> float:
    shifted = logits[0, :-1] - logits[0, :-1].max(-1, keepdims=True)
    return float(np.exp(np.mean(np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(ids) - 1), ids[1:]])))


def main() -> None:
    import onnxruntime
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--target", default="host")
    arguments = parser.parse_args()
    path = Benchmark("distilgpt2-cached", export, {}).path
    ids = np.array(transformers.AutoTokenizer.from_pretrained(NAME)(" ".join(topics["import"].split())).input_ids)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    session = onnxruntime.InferenceSession(path, options)
    runs = {"ONNX Runtime": lambda feed: dict(zip(["logits", *STATE.values()], session.run(None, feed), strict=True))}
    for weights in (None, "int8", "int4"):
        model = tk.compile(path, state=STATE, weights=weights, threads=arguments.threads, target=arguments.target)
        runs[weights or "float32"] = model.run
    prompted = {name: run(start(ids[:PROMPT])) for name, run in runs.items()}
    rounds = rounds_of(
        {name: lambda name=name: generate(runs[name], prompted[name]) for name in runs}, arguments.rounds
    )
    print("| weights | ms a token | speed over float32 | perplexity |")
    for name, run in runs.items():
        milliseconds = 1e3 * median(times[name] for times in rounds) / NEW_TOKENS
        speedup = median(times["float32"] / times[name] for times in rounds)
        score = perplexity(run(start(ids[:SCORED_TOKENS]))["logits"], ids[:SCORED_TOKENS])
        print(f"| {name} | {milliseconds:.1f} | {speedup:.2f} | {score:.1f} |")


if __name__ == "__main__":
    main()
