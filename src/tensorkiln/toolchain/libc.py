"""Stand-ins for each platform's C library to link against: the names of its symbols, and no code."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from tensorkiln.core.target import Target
from tensorkiln.toolchain import cc, glibc, zig
from tensorkiln.toolchain.cache import Cache, key_of

# Where no list of a C library comes with the toolchain, users' files get the part of standard C that computes.
_MATHS = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fdim floor fma fmax "
    "fmin fmod lgamma llrint llround log log10 log1p log2 logb lrint lround modf nearbyint nextafter pow remainder "
    "rint round scalbn sin sinh sqrt tan tanh tgamma trunc"
)
_STANDARD_MATHS = [f"{name}{suffix}" for name in _MATHS.split() for suffix in ("", "f")] + ["frexp", "hypot", "ldexp"]
_STANDARD = (
    "abort abs bsearch calloc free labs llabs malloc memchr memcmp memcpy memmove memset qsort rand realloc srand "
    "strchr strcmp strcpy strlen strncmp strncpy strtod strtol"
)
# These are what runtime/c/posix.h, windows.h, driver.h and files.h call.
_BIONIC = (
    "clock_gettime close getauxval getpid lseek madvise mmap munmap open posix_memalign read sched_getaffinity "
    "sched_setaffinity sched_yield pthread_cond_broadcast pthread_cond_destroy pthread_cond_init pthread_cond_wait "
    "pthread_create pthread_join pthread_mutex_destroy pthread_mutex_init pthread_mutex_lock pthread_mutex_unlock "
    "rename unlink write"
)
_KERNEL32 = (
    "AcquireSRWLockExclusive CloseHandle CreateFileMappingW CreateFileW CreateThread GetFileSizeEx MapViewOfFile "
    "MultiByteToWideChar QueryPerformanceCounter QueryPerformanceFrequency ReleaseSRWLockExclusive "
    "SleepConditionVariableSRW SwitchToThread UnmapViewOfFile VirtualAlloc VirtualFree WaitForSingleObject "
    "WakeAllConditionVariable GetProcAddress LoadLibraryExA DeleteFileW MoveFileExW WriteFile"
)
_LISTED = {
    "android": {
        "libc.so": f"{_STANDARD} {_BIONIC}".split(),
        "libm.so": [*_STANDARD_MATHS, "frexpf", "hypotf", "ldexpf", "sincos", "sincosf"],
        "libdl.so": ["dlopen", "dlsym"],
    },
    "windows": {
        "kernel32.dll": _KERNEL32.split(),
        "ntdll.dll": ["__chkstk"],
        "ucrtbase.dll": [*_STANDARD.split(), *_STANDARD_MATHS, "_aligned_free", "_aligned_malloc"],
    },
}
_GLIBC_FILES = {
    "c": "libc.so.6",
    "m": "libm.so.6",
    "pthread": "libpthread.so.0",
    "dl": "libdl.so.2",
}
_THREADS_IN_LIBC = (2, 34)


def stubs_for(target: Target, with_maths: bool) -> dict[str, bytes]:
    """Libraries to link against, by file name. CC and the linker for macOS have their own. WebAssembly has none."""
    if cc.own_compiler(target):
        return {}
    cache = Cache.default()
    stubs = {}
    for library in _libraries(target, with_maths):
        key = key_of(zig.identity(), target.triple, library, identity(target))
        stubs[library.replace(".dll", ".lib")] = cache.get_or_make(key, _stub, target, library)
    return stubs


def program_stubs(target: Target, bionic: Mapping[str, Sequence[str]]) -> dict[str, bytes]:
    """The same for a program that loads libraries. On Android it also gets the functions in `bionic`, by file."""
    if target.system == "android":
        listed = {file: sorted({*_LISTED["android"].get(file, ()), *names}) for file, names in bionic.items()}
        return {file: _elf_stub(target, file, names, (), "{ global: *; };") for file, names in listed.items()}
    loading = {"libdl.so.2": _stub(target, "libdl.so.2")} if target.system == "linux" else {}
    return stubs_for(target, with_maths=False) | loading


def identity(target: Target) -> str:
    """Tells apart the sets of stubs that one triple may get."""
    return repr(glibc.release_for(target) if target.system == "linux" else _LISTED.get(target.system))


def _libraries(target: Target, with_maths: bool) -> list[str]:
    if target.system != "linux":
        optional = {"libm.so": with_maths, "libdl.so": target.loads_libraries}
        return [file for file in _LISTED.get(target.system, ()) if optional.get(file, True)]
    wanted = {
        "c": True,
        "m": with_maths,
        "pthread": glibc.release_for(target) < _THREADS_IN_LIBC,
        "dl": target.loads_libraries,
    }
    return [file for library, file in _GLIBC_FILES.items() if wanted.get(library)]


def _stub(target: Target, file: str) -> bytes:
    if target.system == "windows":
        definition = "\n".join([f"LIBRARY {file}", "EXPORTS", *_LISTED["windows"][file], ""]).encode()
        return zig.run(["lld-link", "/def:in", "/machine:x64", "/out:made.lib"], {"in": definition}, ["made.lib"])[0]
    if target.system == "android":
        return _elf_stub(target, file, _LISTED["android"][file], (), "{ global: *; };")
    # A reference with no version would bind to a symbol's oldest one, which for condition variables has another ABI.
    every = glibc.exports(target.architecture, glibc.release_for(target))
    exports = sorted((each for each in every if _GLIBC_FILES.get(each.library) == file), key=lambda e: e.version)
    script = "".join(
        f"GLIBC_{major}.{minor}{f'.{patch}' if patch else ''} {{ {' '.join(f'{each.name};' for each in group)} }};\n"
        for (major, minor, patch), group in groupby(exports, lambda each: each.version)
    )
    functions, variables = ([each.name for each in exports if each.is_function is kind] for kind in (True, False))
    return _elf_stub(target, file, functions, variables, script)


def _elf_stub(target: Target, soname: str, functions: Iterable[str], variables: Iterable[str], script: str) -> bytes:
    assembly = "".join(
        f'".globl {name}\\n.type {name}, %{kind}\\n{name}: .long 0\\n"\n'
        for kind, names in (("function", functions), ("object", variables))
        for name in names
    )
    files = {"stub.o": zig.compile_c(f"__asm__({assembly});", [f"--target={target.triple}"]), "script": script.encode()}
    arguments = ["ld.lld", "-shared", "-soname", soname, "--version-script=script", "stub.o", "-o", "made"]
    return zig.run(arguments, files, ["made"])[0]
