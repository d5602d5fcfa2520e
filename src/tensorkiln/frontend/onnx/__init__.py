"""ONNX files, names and versions to the operators of `ops`."""
