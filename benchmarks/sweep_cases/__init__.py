"""The models of sweep.py: at least one for each ONNX operator that tensorkiln imports."""

from sweep_cases import classical, elementwise, layers, movement, selecting

CASES = [*elementwise.CASES, *movement.CASES, *selecting.CASES, *layers.CASES, *classical.CASES]
