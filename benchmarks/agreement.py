"""Whole models of other kinds, each compiled once with symbolic sizes: its largest difference from ONNX Runtime."""

import argparse
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tensorkiln as tk
from models import Benchmark, Feed, in_wheel, noise
from tensorkiln.frontend.hub import fetch

DETECTOR = "facebook/detr-resnet-50"
RANDOM = np.random.default_rng(0)


def timm_name(name: str) -> str:
    *place, kind, tensor = name.split(".")
    prefix = "conv" if kind == "convolution" else "bn"
    match place:
        case ["encoder", "stages", stage, "layers", block, "layer", number]:
            layer = f"layer{int(stage) + 1}.{block}.{prefix}{int(number) + 1}"
        case ["encoder", "stages", stage, "layers", block, "shortcut"]:
            layer = f"layer{int(stage) + 1}.{block}.downsample.{int(prefix == 'bn')}"
        case _:
            layer = f"{prefix}1"
    return f"model.backbone.conv_encoder.model.{layer}.{tensor}"


def export_detector(path: Path, feed: Feed) -> None:
    import safetensors.torch
    import torch
    import transformers

    # It would list each of the backbone's weights as missing, although they are loaded below.
    transformers.logging.set_verbosity_error()

    class Detector(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            # The checkpoint names timm's backbone. transformers has the same one, under other names.
            config = transformers.DetrConfig.from_pretrained(DETECTOR)
            config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
            self.inner = transformers.DetrForObjectDetection.from_pretrained(DETECTOR, config=config)
            backbone = self.inner.model.backbone.model
            stored = safetensors.torch.load_file(fetch(f"hf:{DETECTOR}/model.safetensors"))
            backbone.load_state_dict({name: stored[timm_name(name)] for name in backbone.state_dict()})

        def forward(self, pixel_values: Any) -> Any:
            result = self.inner(pixel_values)
            return result.logits, result.pred_boxes

    sizes = [{2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}]
    example = (torch.rand(1, 3, 256, 320),)
    torch.onnx.export(Detector().eval(), example, path, dynamic_shapes=sizes, external_data=False, verbose=False)


def detector() -> tuple[Path, Iterator[Feed]]:
    feeds = (noise("pixel_values", 1, 3, *size) for size in ((480, 640), (333, 257)))
    return Benchmark("detr", export_detector, {}).path, feeds


def voice_activity() -> tuple[Path, Iterator[Feed]]:
    """An LSTM inside nested Ifs, at both of its sampling rates."""
    path = Benchmark("silero-vad", in_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx"), {}).path
    feeds = (
        noise("input", batch, length) | noise("state", 2, batch, 128) | {"sr": np.array(rate)}
        for batch, length, rate in ((1, 576, 16000), (3, 576, 16000), (2, 288, 8000))
    )
    return path, feeds


def speech() -> tuple[Path, Iterator[Feed]]:
    """The network computes the length of its output. The noise scales are zero."""
    source = "hf:rhasspy/piper-voices/en/en_GB/cori/high/en_GB-cori-high.onnx"
    scales = np.array([0, 1, 0], np.float32)
    feeds = (
        {"input": RANDOM.integers(1, 100, (1, n)), "input_lengths": np.array([n]), "scales": scales} for n in (7, 23)
    )
    return Benchmark("piper", lambda path, _: shutil.copyfile(fetch(source), path), {}).path, feeds


def main() -> None:
    import onnxruntime

    kinds = {kind.__name__: kind for kind in (detector, voice_activity, speech)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=list(kinds), default=list(kinds))
    onnxruntime.set_default_logger_severity(3)
    print("| model | compile s | difference, over the output's peak |")
    for name in parser.parse_args().kinds:
        path, feeds = kinds[name]()
        start = time.perf_counter()
        model, seconds = tk.compile(path), time.perf_counter() - start
        session, worst = onnxruntime.InferenceSession(path), 0.0
        for feed in feeds:
            for ours, theirs in zip(model.run(feed).values(), session.run(None, feed), strict=True):
                assert ours.shape == theirs.shape, (ours.shape, theirs.shape)
                worst = np.maximum(worst, np.abs(ours - theirs).max() / np.abs(theirs).max())
        print(f"| {path.stem} | {seconds:.1f} | {worst:.0e} |", flush=True)


if __name__ == "__main__":
    main()
