"""The C of a GPU library: the runtime for its driver, and the tables that carry its kernels."""

import textwrap
from collections.abc import Sequence
from functools import partial

from tensorkiln.codegen.gpu.tables import Code, print_device_tables
from tensorkiln.codegen.tiers import Tier
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import Target
from tensorkiln.plan.plan import Plan, Verb
from tensorkiln.runtime.sources import c_source
from tensorkiln.support.cpus import usable_cpus
from tensorkiln.toolchain import nvrtc


def device_code(tier: Tier, prelude: str, name: str, layout: bytes, progress: Progress) -> tuple[str, str]:
    """The runtime and the tables. `prelude` makes the tier's functions OpenCL C or CUDA C++."""
    _check_plan(tier.plan)
    if tier.target.device == "cuda":
        codes = _cuda_codes([f"{prelude}\n{text}" for text in tier.functions.values()], tier.target, progress)
    else:
        codes = [Code(["\n".join([prelude, *tier.functions.values()]).encode()])]
    tables = c_source("device_plan.h", name) + print_device_tables(tier, name, layout, codes)
    return c_source(f"{tier.target.device}.c", name), tables


def _check_plan(plan: Plan) -> None:
    if plan.unknown_count or any(action.verb not in (Verb.RUN, Verb.CHECK, Verb.COPY) for action in plan.actions):
        raise UnsupportedError("a GPU cannot run branches, loops, or sizes that depend on the data")


def _cuda_codes(sources: list[str], target: Target, progress: Progress) -> list[Code]:
    """A module for each kernel, so that the cache serves every kernel that another model shares."""
    with progress.phase("compile CUDA"):
        report = partial(progress.report, "compile CUDA", total=len(sources))
        kernels = nvrtc.compile_all(sources, target, usable_cpus(), report)
    machine_code, text, release = [], [], nvrtc.major_release()
    for number, architecture in reversed(list(enumerate(target.architectures))):
        compiled = [each[number] for each in kernels]
        if architecture not in target.ptx_only:
            machine_code.append(Code([each.cubin for each in compiled], architecture, release, is_text=False))
        text.append(Code([each.ptx for each in compiled], architecture, release))
        progress.artifact(f"kernels.sm_{architecture}.ptx", partial(_listing, compiled))
    return machine_code + text


def _listing(kernels: Sequence[nvrtc.Compiled]) -> str:
    """Each module, after what ptxas says of it."""
    return "\n".join(textwrap.indent(each.report, "// ") + each.ptx.decode() for each in kernels)
