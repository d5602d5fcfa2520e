"""What each platform's loader demands of a library, checked on the file, since most of those loaders are not here."""

import re

import pytest

from compiler.networks import network
from compiler.targets.runners import layer, network_for, tool
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.core.target import find_target
from tensorkiln.runtime.sources import c_source
from tensorkiln.toolchain import zig
from tensorkiln.toolchain.outside import header_flags

pytestmark = pytest.mark.slow

API = set(re.findall(r"\b(net_\w+)\(", c_source("api.h", "net")))


def names(listing):
    return {line.split()[-1] for line in listing.splitlines()}


@pytest.mark.parametrize("architecture", ["aarch64", "armv7", "x86_64"])
def test_android(architecture, tmp_path):
    network_for(f"{architecture}-android").save(tmp_path)
    segments, dynamic, sections = (tool(f"llvm-readelf -W {part} libnet.so", tmp_path) for part in ("-l", "-d", "-S"))
    loads = re.findall(r"LOAD +(0x\w+) (0x\w+) \S+ \S+ \S+ (...) (0x\w+)", segments)
    assert len(loads) >= 2
    for offset, address, permissions, alignment in loads:
        assert int(alignment, 16) == 16384 and (int(address, 16) - int(offset, 16)) % 16384 == 0
        assert not {"W", "E"} <= set(permissions)
    assert re.search(r"GNU_STACK.* RW ", segments) and not re.search(r"^ *TLS ", segments, re.MULTILINE)

    tags = set(re.findall(r"0x\w+ \((\w+)\)", dynamic))
    assert {"SONAME", "HASH", "GNU_HASH"} <= tags
    assert tags & {"REL", "RELA"} == {"REL" if architecture == "armv7" else "RELA"}
    assert not tags & {"VERNEED", "VERSYM", "VERDEF", "RPATH", "RUNPATH", "RELR", "ANDROID_REL", "ANDROID_RELA"}
    assert "TEXTREL" not in dynamic and "soname: [libnet.so]" in dynamic
    assert re.findall(r"NEEDED.*\[(.*)\]", dynamic) == ["libc.so"]
    assert ".dynamic" in sections and ".dynstr" in sections
    relocations = set(re.findall(r"R_(?:AARCH64|ARM|X86_64)_(\w+)", tool("llvm-readelf -r libnet.so", tmp_path)))
    assert relocations and relocations <= {"RELATIVE", "JUMP_SLOT", "GLOB_DAT", "ABS64"}

    assert names(tool("llvm-nm -D --defined-only libnet.so", tmp_path)) == API
    assert not any(name.startswith("_") for name in names(tool("llvm-nm -D -u libnet.so", tmp_path)))
    if architecture == "aarch64":
        assert_leaves_x18_alone("libnet.so", tmp_path)


def assert_leaves_x18_alone(library, folder):
    code = tool(f"llvm-objdump -d --no-show-raw-insn {library}", folder)
    assert re.search(r"\bx17\b", code) and re.search(r"\bx19\b", code), "too few registers are in use to tell"
    assert not re.search(r"\b[xw]18\b", code)


@pytest.mark.parametrize(
    ("target", "newest", "conditions"),
    [("x86_64-linux", 17, "3.2"), ("aarch64-linux", 17, "17"), ("armv7-linux", 17, "4"), ("riscv64-linux", 27, "27")],
)
def test_linux_asks_for_no_newer_glibc_than_the_manual_says(target, newest, conditions, tmp_path):
    network_for(target).save(tmp_path)
    imports = dict(name.partition("@GLIBC_2.")[::2] for name in names(tool("llvm-nm -D -u libnet.so", tmp_path)))
    assert all(version and int(version.split(".")[0]) <= newest for version in imports.values())
    assert imports["pthread_cond_wait"] == conditions
    needed = re.findall(r"NEEDED.*\[(.*)\]", tool("llvm-readelf -d libnet.so", tmp_path))
    assert needed == ["libc.so.6", "libpthread.so.0"]
    if target == "armv7-linux":  # It has tables of another form, in which neighbours may share an entry.
        assert tool("llvm-readelf --unwind libnet.so", tmp_path).count("Model: Compact") >= len(API)
    else:
        assert tool("llvm-dwarfdump --eh-frame libnet.so", tmp_path).count(" FDE ") >= len(API)
    assert names(tool("llvm-nm -D --defined-only libnet.so", tmp_path)) == API


def test_macos(tmp_path):
    network_for("aarch64-macos").save(tmp_path)
    exported = re.findall(r"0x\w+ +_(\w+)", tool("llvm-objdump --macho --exports-trie libnet.dylib", tmp_path))
    assert set(exported) - {"__dso_handle", "_mh_dylib_header"} == API
    offered = set(re.findall(r"\w+", zig.resource("libc/darwin/libSystem.tbd").read_text()))
    imported = names(tool("llvm-nm -u libnet.dylib", tmp_path))
    assert {"_pthread_create", "_sysctlbyname"} <= imported <= offered
    commands = tool("llvm-objdump --macho --private-headers libnet.dylib", tmp_path)
    assert re.findall(r"_DYLIB\n.*\n +name (\S+)", commands) == ["@rpath/libnet.dylib", "/usr/lib/libSystem.B.dylib"]
    assert "minos 11.0" in commands and "LC_CODE_SIGNATURE" in commands and "__unwind_info" in commands
    assert_leaves_x18_alone("libnet.dylib", tmp_path)


def test_ios(tmp_path):
    build(network(), Options(name="net", target="aarch64-ios:neon")).save(tmp_path)
    commands = tool("llvm-objdump --macho --private-headers libnet.a", tmp_path)
    assert set(re.findall(r"platform (\w+)", commands)) == {"ios"} and "minos 14.0" in commands
    # The toolchain lists only macOS's libSystem, which has the same functions as far as they are used here.
    offered = set(re.findall(r"\w+", zig.resource("libc/darwin/libSystem.tbd").read_text()))
    symbols = re.findall(r" ([TU]) (_\w+)", tool("llvm-nm libnet.a", tmp_path))
    assert {name[1:] for kind, name in symbols if kind == "T"} >= API
    assert {name for kind, name in symbols if not name.startswith("_net_")} <= offered
    assert_leaves_x18_alone("libnet.a", tmp_path)

    target = find_target("aarch64-ios")
    modules = ["-fmodules", "-fmodules-cache-path=modules", "-Werror", f"-I{tmp_path}", f"--target={target.triple}"]
    text = "#pragma clang module import net\nint count(void) { return net_describe()->input_count; }"
    assert zig.compile_c(text, ["-ffreestanding", *modules], {"unused": b""})


def test_windows(tmp_path):
    build(layer()[0], Options(name="net", target="x86_64-windows:avx2")).save(tmp_path)
    assert set(re.findall(r"Name: (\w+)", tool("llvm-readobj --coff-exports libnet.dll", tmp_path))) == API
    assert {f"__imp_{name}" for name in API} <= set(tool("llvm-nm libnet.lib", tmp_path).split())
    imports = tool("llvm-readobj --coff-imports libnet.dll", tmp_path).split("Import {")[1:]
    lists = {"kernel32": "kernel32.def.in", "ntdll": "ntdllcrt.def.in", "ucrtbase": "ucrtbase-common.def.in"}
    assert len(imports) >= 2
    for library in imports:
        offered = zig.resource(f"libc/mingw/lib-common/{lists[re.search(r'Name: (.+).dll', library)[1]]}").read_text()
        assert set(re.findall(r"Symbol: (\w+)", library)) <= set(re.findall(r"\w+", offered))
    headers = tool("llvm-readobj --file-headers libnet.dll", tmp_path)
    assert all(flag in headers for flag in ("IMAGE_FILE_DLL", "DYNAMIC_BASE", "NX_COMPAT"))
    assert tool("llvm-readobj --unwind libnet.dll", tmp_path).count("RuntimeFunction") >= 10


def test_webassembly_imports_nothing(tmp_path):
    network_for("wasm32").save(tmp_path)
    script = """const code = new WebAssembly.Module(fs.readFileSync("libnet.wasm"));
        console.log(WebAssembly.Module.imports(code).length, ...WebAssembly.Module.exports(code).map(e => e.name))"""
    count, *exported = tool(f"node -e '{script}'", tmp_path).split()
    assert count == "0" and set(exported) == API | {"memory", "net_heap_allocate", "net_heap_free"}


@pytest.mark.parametrize(
    ("platform", "file"),
    [
        ("x86_64-linux", "posix.h"),
        ("aarch64-linux", "posix.h"),
        ("armv7-linux", "posix.h"),
        ("riscv64-linux", "posix.h"),
        ("aarch64-macos", "posix.h"),
        ("x86_64-windows", "windows.h"),
    ],
)
def test_what_the_runtime_spells_out_agrees_with_the_systems_headers(platform, file):
    """Builds the runtime against the real headers too, as a user of the source bundle does."""
    target = find_target(platform)
    flags = [f"--target={target.triple}", *header_flags(target), "-Wall", "-Wextra", "-Werror"]
    spelled = c_source(file, "net").partition("#else /* The pinned")[2]
    if file == "posix.h":
        apple, linux = re.search(r"(?s)#ifdef __APPLE__(.*?)#else(.*?)#endif", spelled).groups()
        spelled = spelled.replace(linux if platform == "aarch64-macos" else apple, "")
    constants = re.findall(r"\b([A-Z_][A-Z0-9_]+) = (\w+)", spelled)
    sizes = ["pthread_mutex_t", "pthread_cond_t"] if file == "posix.h" else []
    facts = [f"{name} == {value}" for name, value in constants] + [f"sizeof({name}) <= 64" for name in sizes]
    assert len(constants) >= 9
    checks = "".join(f'_Static_assert({fact}, "");\n' for fact in facts)
    assert zig.compile_c(c_source("library.c", "net") + checks, flags)
