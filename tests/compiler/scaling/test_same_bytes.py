"""Shared kernels and the tables around them do not depend on hash seeds, addresses or what the cache has seen."""

import os
import subprocess
import sys

import onnx
import pytest

from compiler.scaling import graphs

SCRIPT = """
import hashlib, sys
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
for path in sys.argv[1:]:
    bundle = build(path, Options(emit="source", weights="float16"))
    files = (bundle.library, bundle.weights, bundle.header, *bundle.extras.values())
    print(path, *(hashlib.sha256(file).hexdigest() for file in files))
"""


@pytest.mark.slow
def test_hash_seeds_and_earlier_compiles_make_no_difference(tmp_path):
    models = {"routed": graphs.routed_experts(5), "more": graphs.routed_experts(7), "masked": graphs.masked_experts(5)}
    for name, model in models.items():
        onnx.save(model, tmp_path / name)
    digests = []
    for seed, names in enumerate([list(models), list(models)[::-1]]):
        settings = os.environ | {"TENSORKILN_CACHE_DIR": str(tmp_path / f"cache{seed}"), "PYTHONHASHSEED": str(seed)}
        printed = subprocess.check_output([sys.executable, "-c", SCRIPT, *names], cwd=tmp_path, env=settings)
        digests.append(sorted(printed.splitlines()))
    assert digests[0] == digests[1] and len(digests[0]) == len(models)
