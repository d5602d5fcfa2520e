import json
import os
from pathlib import Path

import numpy as np
import pytest

from compiler.differential import assert_close
from compiler.networks import network
from compiler.targets.runners import ARM_ROOT, FEED, needs, network_for
from models import onnxruntime_outputs
from tensorkiln.core.target import host
from tensorkiln.support.machine import this_cpu
from tensorkiln.tools.remote.machine import Facts
from tensorkiln.tools.remote.runner import runner_for

WRAPPERS = Path(__file__).parents[3] / "examples/via"
CROSS_ROOTS = [Path("/usr", name) for name in ("arm-linux-gnueabihf", "arm-linux-gnueabi", "riscv64-linux-gnu")]
A53 = f"qemu-aarch64 -L {ARM_ROOT} -cpu cortex-a53"


def assert_runs(tensorkiln, target, via):
    network_for(target).save("bundle")
    status, _, err = tensorkiln(f"run bundle -i feed.npz -o out.npz --threads 2 --via '{via}'")
    assert status == 0, err
    assert_close(dict(np.load("out.npz")), onnxruntime_outputs(network(), FEED), via)


@pytest.mark.parametrize(
    ("target", "via"), [("aarch64-linux", A53), ("x86_64-linux", "qemu-x86_64 -cpu Nehalem"), ("wasm32", "node")]
)
def test_a_bundle_runs_in_an_emulator(tensorkiln, target, via):
    needs(via.split()[0])
    assert_runs(tensorkiln, target, via)


def test_only_the_runner_and_the_pipe_are_needed(tensorkiln, script):
    script("far away", 'mkdir far; cp "$2" far/it; rm -r "$2" bundle feed.npz; echo "$1" > said; cd far; env -i ./it')
    assert_runs(tensorkiln, "host", '"./far away" "$HOME;*"')
    assert (Path("said").read_text(), os.listdir("far")) == ("$HOME;*\n", ["it"])


def test_the_ssh_wrapper_with_a_mock_of_ssh(tensorkiln, script, monkeypatch):
    mock = script("bin/ssh", 'echo "$4|$5|$6" >> heard; exec sh -c "$(echo "$7" | sed "s|/tmp/|$TMPDIR/|g")"')
    monkeypatch.setenv("PATH", f"{mock.parent}:{os.environ['PATH']}")
    assert_runs(tensorkiln, "host", f'{WRAPPERS}/ssh.sh -i "my key" board.invalid')
    assert Path("heard").read_text() == "-i|my key|board.invalid\n" * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "via"),
    [
        ("armv7-linux", "qemu-arm -L /usr/arm-linux-gnueabihf -cpu cortex-a8"),
        ("riscv64-linux", "qemu-riscv64 -L /usr/riscv64-linux-gnu"),
        *((f"{cpu}-android", f"{WRAPPERS}/qemu-android.sh {cpu}") for cpu in ("aarch64", "armv7", "x86_64")),
    ],
    ids=lambda text: text.split()[-1],
)
def test_a_bundle_for_a_phone_or_a_board_runs_in_qemu(tensorkiln, target, via):
    needs("qemu-arm")
    if target.startswith(("armv7", "riscv64")) and not all(root.exists() for root in CROSS_ROOTS):
        pytest.skip("needs the cross packages of glibc that .ci/run installs")
    assert_runs(tensorkiln, target, via)


def test_the_adb_wrapper_with_a_mock_of_adb(tensorkiln, script, monkeypatch):
    needs("qemu-aarch64")
    # No loader of Android's is packaged, so glibc stands in for bionic.
    for link, file in {
        "system/bin/linker64": "ld-linux-aarch64.so.1",
        "libc.so": "libc.so.6",
        "libdl.so": "libdl.so.2",
    }.items():
        Path("phone", link).parent.mkdir(parents=True, exist_ok=True)
        Path("phone", link).symlink_to(ARM_ROOT / "lib" / file)
    qemu = f"qemu-aarch64 -L phone -E LD_LIBRARY_PATH=phone:{ARM_ROOT}/lib"
    mock = script(
        "bin/adb",
        f"""last=$(echo "$3" | sed "s|/data/local/tmp|$TMPDIR|g; s|&& |\\&\\& {qemu} |")
        if [ $1 = push ]; then cp "$2" "$last"; echo 1 file pushed; else exec sh -c "$last"; fi""",
    )
    monkeypatch.setenv("PATH", f"{mock.parent}:{os.environ['PATH']}")
    assert_runs(tensorkiln, "aarch64-android", WRAPPERS / "adb.sh")


def test_the_runner_for_macos_links():
    assert runner_for("aarch64-macos")[1].startswith(bytes.fromhex("cffaedfe0c000001"))


def test_verify_builds_for_the_target(tensorkiln):
    needs("qemu-aarch64")
    status, out, _ = tensorkiln(f"verify net.onnx -i feed.npz --target aarch64-linux --via '{A53}' --json")
    assert (status, json.loads(out)["matches"]) == (0, True)
    status, out, _ = tensorkiln("verify net.onnx -i feed.npz --keep stem --via env --tolerance 0 --json")
    assert (status, json.loads(out)["first_difference"]["value"]) == (1, "stem")


def test_bench_reports_the_device(tensorkiln):
    status, out, _ = tensorkiln("bench net.onnx -i feed.npz --via env --seconds 0.05 --threads 1 --json")
    report = json.loads(out)
    [ours] = report["engines"]
    assert (status, report["device"]) == (0, {"cpu": this_cpu().name, "tier": host().tier})
    assert min(ours[key] for key in ("runs", "median_seconds", "load_seconds", "peak_memory_bytes")) > 0


def test_a_phone_is_named_by_its_kinds_of_core():
    cores = "".join(f"CPU implementer\t: 0x41\nCPU part\t: {part}\n\n" for part in ("0xd05", "0xd05", "0xd0b"))
    facts = Facts.parse(f"tiers: 3\ncpus: 3\nbrand: aarch64 0x41 0xd0b\nVmHWM:\t 2 kB\n{cores}", "aarch64-android")
    assert facts == Facts("aarch64 0x41 0xd05 + 0x41 0xd0b", 3, frozenset({"neon", "dotprod"}), 2048)


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        (None, "cannot start the --via command './wrapper': No such file"),
        ("echo no route >&2; exit 255", "ended with status 255 before the runner started\n  no route"),
        ('echo Welcome aboard; exec "$1"', "wrote 'Welcome aboard' to stdout"),
        (r"printf 'tensorkiln runner 1\r\n'", "changes line endings"),
        ("echo tensorkiln runner 1; echo logout; cat > /dev/null", "wrote 'logout' to stdout"),
        ("echo tensorkiln runner 1; kill -SEGV $$", "died (Segmentation fault) while the runner was in use"),
        ('dd bs=1 count=2000 2> /dev/null | "$1"', "while the runner was in use"),
        ("exec sleep 100", "did not start the runner within 1 s"),
        ("echo tensorkiln runner 1; exec sleep 100", "has not responded for 1 s"),
    ],
)
def test_a_failing_command_is_explained(tensorkiln, script, monkeypatch, wrapper, message):
    if "1 s" in message:
        monkeypatch.setattr("tensorkiln.tools.remote.link.PATIENCE_SECONDS", 1)
    if wrapper:
        script("wrapper", wrapper)
    network_for("host").save("bundle")
    status, _, err = tensorkiln("run bundle -i feed.npz --via ./wrapper")
    assert status == 1
    assert message in err


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run net.onnx --via ''", 2, "expected a command"),
        ("run net.onnx --via 'a \"b'", 2, "cannot split"),
        ("verify net.onnx --target wasm32", 2, "needs --via"),
        ("bench . --target wasm32 --via node", 2, "already compiled"),
        ("tune net.onnx --via env --scheduler somewhere", 2, "cannot be combined"),
        ("tune net.onnx --via node --target wasm32", 1, "no clock"),
        ("tune net.onnx --via env --target x86_64-windows", 1, "no runner"),
        ("run net.onnx --via env", 1, "missing input"),
    ],
)
def test_misuse(tensorkiln, line, status, message):
    outcome = tensorkiln(line)
    assert outcome.status == status
    assert message in " ".join(outcome.err.split())


def test_a_cpu_without_the_tier_is_named(tensorkiln):
    needs("qemu-x86_64")
    status, _, err = tensorkiln("tune net.onnx --target x86_64-linux:avx2 --via 'qemu-x86_64 -cpu Nehalem'")
    assert status == 1
    assert "Nehalem" in err and "lacks avx2" in err
