#!/bin/bash
# Runs the tests of hosts with a Python for Windows, in Wine. Needs wine, micromamba and pip.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$(realpath -m "${1:-build/wine}")

if [ ! -d "$folder/python/Lib/site-packages/ziglang" ]; then
    micromamba create -q -y -p "$folder/python" --platform win-64 -c conda-forge python=3.11
    # Later releases of typer need a library that Wine 8 lacks.
    python3 -m pip install -q --no-compile --target "$folder/python/Lib/site-packages" --platform win_amd64 \
        --python-version 3.11 --only-binary :all: colorama ml_dtypes numpy onnx onnxruntime pillow platformdirs psutil \
        pytest pytest-timeout rich typer==0.16.0 click==8.1.8 "$(grep -o 'ziglang==[0-9.]*' pyproject.toml)"
fi

# The C library that comes with that Python is Microsoft's own.
export WINEPREFIX="$folder/prefix" WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml="
wine winecfg -v win10
export WINEPATH="Z:$folder/python/Library/bin" PYTHONPATH="Z:$PWD/src" TENSORKILN_CACHE_DIR="Z:$folder/cache"
# Python does not start in Wine if its output is a file, so that goes through a pipe.
wine "$folder/python/python.exe" -m pytest -q -p no:cacheprovider \
    tests/support/test_system.py tests/support/test_hosts.py tests/ort tests/runtime/test_batcher.py </dev/null 2>&1 | cat
