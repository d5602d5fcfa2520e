"""`tensorkiln quantize`: a float32 ONNX model and sample inputs to an int8 model in the QDQ form."""
