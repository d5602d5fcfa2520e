#!/bin/sh
# On a machine with an NVIDIA GPU: run the GPU tests, and then benchmarks/gpu.py with this script's arguments.
#
# It works from a checkout, with no network. $PYTHON needs NumPy, ml_dtypes, onnx, onnxruntime, psutil, rich, typer,
# pytest, pytest-xdist, transformers and a PyTorch for CUDA, which brings NVRTC. Without ziglang, $CC builds the C.
set -u
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" CC="${CC:-gcc}"
export TENSORKILN_CACHE_DIR="${TENSORKILN_CACHE_DIR:-$PWD/build/test-cache}"

# With no GPU the tests would pass, having run nothing on one.
"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "PyTorch finds no NVIDIA GPU")' || exit

status=0
"$python" -m pytest -q -rfEs --tb=short -n auto --dist worksteal tests/gpu || status=1
"$python" benchmarks/gpu.py "$@" || status=1
exit $status
