"""How long BERT takes to compile from ONNX, from an exported program, and under `torch.compile`.

The weights are random, so nothing is downloaded. It needs `transformers`. Each compile starts with an empty cache.
"""

import argparse
import io
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers

import tensorkiln as tk
from tensorkiln.support.timing import timed

NAMES = ["input_ids", "attention_mask"]


class Encoder(torch.nn.Module):
    def __init__(self, **sizes: int) -> None:
        super().__init__()
        self.model = transformers.BertModel(transformers.BertConfig(**sizes))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, attention_mask)[0]


def texts(count: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(30000, (count, length)), (torch.arange(length) < length - 2).long().repeat(count, 1)


@contextmanager
def empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TENSORKILN_CACHE_DIR"] = folder
        yield


def from_exports() -> None:
    """BERT-base, with a symbolic batch and length. The exports are PyTorch's own work, and are not timed."""
    model, inputs = Encoder().eval(), texts(2, 16)
    axes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=512)}
    program = torch.export.export(model, inputs, dynamic_shapes=[axes, axes])
    with warnings.catch_warnings(action="ignore"):
        named = {name: {0: "batch", 1: "length"} for name in NAMES}
        torch.onnx.export(model, inputs, file := io.BytesIO(), input_names=NAMES, dynamic_axes=named, dynamo=False)
    # The first also pays for importing the compiler.
    for title, source in (("an exported program", program), ("ONNX", file.getvalue())):
        with empty_cache():
            print(f"From {title}: {timed(tk.compile, source)[1]:.1f} s")


def under_torch_compile() -> None:
    """A model of MiniLM's size. Dynamo captures it anew for the first shape, another length and another batch."""
    model = Encoder(hidden_size=384, num_hidden_layers=6, intermediate_size=1536).eval()
    # The backend `eager` compiles nothing, so its times are Dynamo's own.
    for backend, dynamic in (("eager", None), ("tensorkiln", None), ("tensorkiln", True)):
        torch.compiler.reset()
        compiled = torch.compile(model, backend=backend, dynamic=dynamic)
        with empty_cache():
            stalls = [timed(compiled, *texts(*shape))[1] for shape in ((2, 16), (2, 24), (5, 30), (7, 40))]
        print(f"First calls with {backend=}, {dynamic=}:", ", ".join(f"{stall:.1f} s" for stall in stalls))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with torch.no_grad():
        from_exports()
        under_torch_compile()
