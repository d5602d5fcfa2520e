"""Converts a Keras file or a SavedModel: `python -P converter.py SOURCE FOLDER`.

It has a process of its own, since TensorFlow prints freely, keeps a gigabyte, and aborts on some damaged files. It
writes the TFLite file into the folder, with a report: the names of the inputs and outputs in order, or the error.
"""

import json
import sys
from pathlib import Path
from typing import Any

MODEL_FILE, REPORT_FILE = "model.tflite", "report.json"
MAIN_SIGNATURE = "serving_default"


def _export(source: Path, folder: Path) -> dict[str, list[str]]:
    """As a SavedModel, whose ports are named by their positions. A signature has no order, and allows few names."""
    import keras
    import tensorflow as tf

    model = keras.saving.load_model(source, compile=False)
    if not getattr(model, "inputs", None):  # A subclass knows its inputs only from having been called.
        model.export(folder, verbose=False)
        return {}
    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input

    def call(*tensors: Any) -> dict[str, Any]:
        given = keras.tree.pack_sequence_as(inputs, tensors)
        return {f"port_{n}": each for n, each in enumerate(keras.tree.flatten(model(given, training=False)))}

    archive = keras.export.ExportArchive()
    archive.track(model)
    specs = [tf.TensorSpec(each.shape, each.dtype, f"port_{n}") for n, each in enumerate(model.inputs)]
    archive.add_endpoint(MAIN_SIGNATURE, call, specs)
    archive.write_out(str(folder), verbose=False)
    outputs = getattr(model, "output", None)
    names = sorted(outputs) if isinstance(outputs, dict) else getattr(model, "output_names", [model.layers[-1].name])
    return {"inputs": [each.name for each in model.inputs], "outputs": list(map(str, names))}


def _convert(folder: Path) -> bytes:
    import tensorflow as tf

    try:
        converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
    except Exception:
        # Its objects, such as an old optimiser, may not be restorable, and this loader needs only its graph.
        converter = tf.compat.v1.lite.TFLiteConverter.from_saved_model(str(folder))
    # What has no built-in operator is left to the importer, which has some of it and lists the rest.
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    converter.allow_custom_ops = True
    # Lowered, a recurrent layer would copy all its outputs in every step, and would need a fixed batch.
    converter._experimental_lower_tensor_list_ops = False
    return bytes(converter.convert())


def main(source: Path, folder: Path) -> None:
    report: dict[str, Any] = {}
    try:
        if not source.is_dir():
            report = _export(source, source := folder / "saved")
        (folder / MODEL_FILE).write_bytes(_convert(source))
    except Exception as error:  # TensorFlow's and Keras's errors share no base.
        report = {"error": str(error) or type(error).__name__}
    (folder / REPORT_FILE).write_text(json.dumps(report))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
