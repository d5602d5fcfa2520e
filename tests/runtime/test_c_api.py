import re
import shutil
import subprocess
from pathlib import Path

import pytest

import tensorkiln as tk
from runtime import plans
from tensorkiln.codegen.tables import print_tables
from tensorkiln.codegen.tiers import Tier
from tensorkiln.core.target import SSE2, host
from tensorkiln.runtime.sources import c_source

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

DRIVER = Path(__file__).with_name("driver.c")
STRICT = "-std=c11 -Wall -Wextra -Wpedantic -Werror"


def shell(command, folder):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def build_example(folder):
    shell(re.search(r"gcc .*", (folder / "example.c").read_text())[0] + f" {STRICT}", folder)


def test_a_c_program_uses_the_library(folder):
    shell(f"gcc -DCOUNT_ALLOCATIONS -I. '{DRIVER}' libnet.so -Wl,-rpath,. -pthread -lm -o driver", folder)
    assert shell("./driver", folder) == "passed\n"


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_runtime_is_clean_under_sanitizers(bundle, folder, sanitizers):
    gcc = f"gcc -g -O1 -fsanitize={sanitizers} -fno-sanitize-recover=all"
    probe = f"echo 'int main(void) {{}}' | {gcc} -x c - -o probe && ./probe"
    if subprocess.run(probe, shell=True, cwd=folder, capture_output=True).returncode:
        pytest.skip(f"-fsanitize={sanitizers} does not work on this machine")
    tables = print_tables([Tier(host(), plans.layers(), {})], "net", bytes(bundle.weights[32:48]))
    (folder / "runtime.c").write_text(c_source("library.c", "net") + tables)
    (folder / "kernels.c").write_text(plans.PRELUDE + "".join(plans.FUNCTIONS.values()))
    shell(f"{gcc} {STRICT} -c runtime.c && {gcc} -I. '{DRIVER}' kernels.c runtime.o -pthread -lm -o driver", folder)
    assert shell("./driver", folder) == "passed\n"


def test_the_example_builds_as_its_comment_says(folder):
    build_example(folder)
    assert shell("net/example", folder.parent).endswith("sums [3]: 20 20 20\n")
    x = plans.rows_of(3)
    x.tofile(folder / "x.raw")
    sums = shell("./example x.raw", folder).split(":")[-1].split()
    assert list(map(float, sums)) == plans.layers_reference(x)["sums"].tolist()


@pytest.mark.parametrize("name", ["int", "shm", "c", "stdio", "tk", "tensorkiln"])
def test_names_that_mean_something_in_c(name, tmp_path):
    plans.build(plans.layers(), name).save(tmp_path)
    build_example(tmp_path)
    assert shell("./example", tmp_path).endswith("20 20 20\n")


def test_any_text_survives_the_trip_through_c(tmp_path):
    text = 'a"b\\ */ /* ??/\n#error é1 %s NAME \\'
    plans.build(plans.layers(input_name=text, message=text)).save(tmp_path)
    build_example(tmp_path)
    with tk.load(tmp_path) as model, pytest.raises(tk.RunError) as caught:
        model.run({text: plans.rows_of(1) * float("nan")})
    assert str(caught.value) == text


def test_two_models_share_a_program_and_a_pool(folder):
    plans.build(plans.addition(), "sum", SSE2).save(folder.parent / "sum")
    (folder.parent / "both.c").write_text("""
        #include "net/net.h"
        #include "sum/sum.h"
        int main(void) {
            tensorkiln_pool *pool; sum_model *model; sum_context *context; size_t size;
            float a[] = {1, 2}, c[2];
            return net_pool_create(2, &pool) || sum_model_open("sum/sum.weights", NULL, &model) ||
                   sum_context_create(model, pool, &context) || sum_context_prepare(context, (int64_t[]){2}, &size) ||
                   sum_context_run(context, (const void *[]){a, a}, (void *[]){c}, NULL, 0) || c[1] != 4;
        }""")
    command = f"gcc {STRICT} both.c net/libnet.so sum/libsum.so -Wl,-rpath,net:sum && ./a.out; echo $?"
    assert shell(command, folder.parent) == "0\n"


def test_the_library_exports_only_its_api_and_needs_only_libc(folder):
    exported = set(shell("nm -D --defined-only libnet.so", folder).split()[2::3])
    assert exported == set(re.findall(r"\b(net_\w+)\(", (folder / "net.h").read_text()))
    needed = re.findall(r"NEEDED.*\[(.*)\]", shell("readelf -d libnet.so", folder))
    assert "libc.so.6" in needed and set(needed) <= {"libc.so.6", "libpthread.so.0"}
