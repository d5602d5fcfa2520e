"""Shows that a change leaves the compiler's results alone: `python scripts/fingerprint.py OLD [NEW]`.

For a corpus of models and targets it hashes the generated files, less their comments. It also lists the group keys and
the candidates' labels, which users' tuning records name. OLD and NEW are commits, and NEW is the working tree by
default. Each is read by its own copy of this script, with an empty cache. It exits with 1 if they differ. With no
commit, it prints the lines.
"""

import argparse
import difflib
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
CPUS = ("x86_64-linux:avx2", "x86_64-linux:avx512vnni", "aarch64-android", "wasm32")
RANDOM_GRAPHS = 24
_COMMENT = re.compile(rb"/\*.*?\*/", re.DOTALL)


def corpus(files: list[Path]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """A name, a model and its options."""
    sys.path.append(str(ROOT / "tests"))
    from compiler.integer.layers import integer_model
    from compiler.networks import network
    from compiler.random_graphs import random_graph
    from frontend.cases import CASES
    from gpu.llama import STATE, llama

    for target in (*CPUS, "opencl", "cuda:sm_80"):
        yield "network", network(), {"target": target}
        yield "integers", integer_model()[0], {"target": target}
        yield from ((file.name, file, {"target": target}) for file in files)
    for options in ({"weights": "int4"}, {"weights": "float16"}, {"strict_math": True}):
        yield "llama", llama(), {"target": CPUS[0], "state": STATE, **options}
    yield "llama", llama(), {"target": "cuda:sm_80", "state": STATE, "precision": "half"}
    for number, (name, make) in enumerate(CASES.items()):
        yield name, make()[0], {"target": CPUS[number % 2]}
    for seed in range(RANDOM_GRAPHS):
        yield f"random{seed}", random_graph(seed)[0], {"target": (*CPUS[:2], "opencl")[seed % 3]}


def fingerprint(files: list[Path]) -> Iterator[str]:
    from tensorkiln.compiler.backends import backend_for
    from tensorkiln.compiler.options import Options
    from tensorkiln.compiler.pipeline import compile_model
    from tensorkiln.selection.operands import Operands

    for name, model, settings in corpus(files):
        options = Options(name="net", emit="source", **settings)
        compilation = compile_model(model, options)
        title = " ".join([name, *(f"{key}={value}" for key, value in settings.items() if key != "state")])
        bundle = compilation.bundle
        for file, content in {**bundle.extras, "header": bundle.header, "weights": bundle.weights.tobytes()}.items():
            yield f"{title}: {file} {_hash(content if file == 'weights' else _COMMENT.sub(b'', content))}"
        for key, compiled in {each.group.key: each for each in compilation.planned.step_groups}.items():
            offered = backend_for(compilation.target).candidates(Operands(compiled.group.template), options.techniques)
            labels = _hash("\n".join(sorted(candidate.label for candidate in offered)).encode())
            yield f"{title}: group {key}, candidates {labels}, chosen {compiled.kernel.label}"


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def lines_of(commit: str | None, files: list[Path]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder) if commit else ROOT
        if commit:
            archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True)
            subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
        settings = {"PYTHONPATH": str(tree / "src"), "TENSORKILN_CACHE_DIR": f"{folder}/cache"}
        command = [sys.executable, tree / "scripts/fingerprint.py", *(f"--model={file.resolve()}" for file in files)]
        done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout.splitlines()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", nargs="?")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--model", type=Path, action="append", default=[], help="a file to add to the corpus")
    arguments = parser.parse_args()
    if arguments.old is None:
        print(*fingerprint(arguments.model), sep="\n")
        return 0
    with ThreadPoolExecutor(2) as threads:
        old, new = threads.map(lambda commit: lines_of(commit, arguments.model), (arguments.old, arguments.new))
    changes = list(difflib.unified_diff(old, new, arguments.old, arguments.new or "the working tree", n=0, lineterm=""))
    print(*changes or [f"All {len(new)} lines are the same."], sep="\n")
    return bool(changes)


if __name__ == "__main__":
    sys.exit(main())
