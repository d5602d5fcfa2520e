"""A CMakeLists.txt that builds a model's C files with the user's own gcc or clang."""

from collections.abc import Iterable, Mapping, Sequence

from tensorkiln.core.target import Target
from tensorkiln.toolchain.build import CLANG_FLAGS, GCC_FLAGS, RESULT_FLAGS


def print_project(
    name: str,
    kernels: Mapping[Target, Sequence[str]],
    others: Sequence[str],
    archives: Sequence[str],
    libraries: Sequence[str],
    embedded: str | None,
    scripts: Sequence[str] = (),
) -> str:
    """`kernels` and `others` are files to build, `libraries` are linker flags, and `embedded` is a file to embed.

    `scripts` are CMake files that add to the library.
    """
    library, folder = f"{name}_library", "${CMAKE_CURRENT_SOURCE_DIR}"
    files = [*others, *(file for tier in kernels.values() for file in tier)]
    lowest = next(iter(kernels))
    lines = [
        f"# The model {name}, for {lowest.architecture}. Add this folder to a project, and link {library}.",
        "cmake_minimum_required(VERSION 3.16)",
        f"project({name}_model C)",
        "",
        f"add_library({library}{_each_on_a_line(files)})",
        f'target_include_directories({library} PUBLIC "{folder}")',
        f"set_target_properties({library} PROPERTIES",
        f'    OUTPUT_NAME "{name}" C_STANDARD 11 C_EXTENSIONS ON',
        f"    C_VISIBILITY_PRESET hidden{' POSITION_INDEPENDENT_CODE ON' * (not lowest.is_bare_metal)})",
        f"target_link_libraries({library} PRIVATE{_each_on_a_line([*(_in_folder(a) for a in archives), *libraries])})",
        *(_options(library, kernels) if lowest.triple else []),  # Portable C needs none.
    ]
    if embedded:
        lines += [
            f"set_source_files_properties({name}_weights.c PROPERTIES OBJECT_DEPENDS {_in_folder(embedded)}",
            f'    COMPILE_DEFINITIONS "TK_WEIGHTS_FILE=\\"{folder}/{embedded}\\"")',
        ]
    lines += [
        *(f"include({_in_folder(script)})" for script in scripts),
        "",
        f"add_executable({name}_example EXCLUDE_FROM_ALL example.c)",
        f"target_link_libraries({name}_example PRIVATE {library})",
    ]
    return "\n".join(lines) + "\n"


def _options(library: str, kernels: Mapping[Target, Sequence[str]]) -> list[str]:
    return [
        "",
        "# Results depend on these flags. Never add -ffast-math.",
        f"target_compile_options({library} PRIVATE -O2 {' '.join(RESULT_FLAGS)})",
        "# The kernels are already vectorised, unrolled and ordered to fit the registers.",
        'if(CMAKE_C_COMPILER_ID MATCHES "Clang")',
        f"    set(as_written {' '.join(CLANG_FLAGS)})",
        'elseif(CMAKE_C_COMPILER_ID STREQUAL "GNU")',
        f"    set(as_written {' '.join(GCC_FLAGS)})",
        "else()",
        '    message(FATAL_ERROR "The kernels use GNU vector types, so they need gcc or clang.")',
        "endif()",
        "",
        "# Only a tier's own files may use its instructions. The library chooses a tier when a model is opened.",
        *(
            f"set_source_files_properties({_each_on_a_line(tier)}\n"
            f'    PROPERTIES COMPILE_OPTIONS "${{as_written}};{";".join(target.flags)}")'
            for target, tier in kernels.items()
            if tier
        ),
    ]


def _in_folder(file: str) -> str:
    return f'"${{CMAKE_CURRENT_SOURCE_DIR}}/{file}"'


def _each_on_a_line(items: Iterable[str]) -> str:
    return "".join(f"\n    {item}" for item in items)
