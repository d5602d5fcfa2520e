"""The C of a GPU library: the runtime for its driver, and the tables that carry its kernels."""

from tensorkiln.codegen.device_tables import print_device_tables
from tensorkiln.codegen.tiers import Tier
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.progress import Progress
from tensorkiln.plan.plan import Plan, Verb
from tensorkiln.runtime.cpus import usable_cpus
from tensorkiln.runtime.sources import c_source
from tensorkiln.toolchain import nvrtc


def device_code(tier: Tier, prelude: str, name: str, layout: bytes, progress: Progress) -> tuple[str, str]:
    """The runtime and the tables. `prelude` makes the tier's functions OpenCL C or CUDA C++."""
    _check_plan(tier.plan)
    if tier.target.device == "cuda":
        images = _cuda_images([f"{prelude}\n{text}" for text in tier.functions.values()], progress)
    else:
        images = {0: ["\n".join([prelude, *tier.functions.values()]).encode()]}
    tables = c_source("device_plan.h", name) + print_device_tables(tier, name, layout, images)
    return c_source(f"{tier.target.device}.c", name), tables


def _check_plan(plan: Plan) -> None:
    if plan.unknown_count or any(action.verb not in (Verb.RUN, Verb.CHECK, Verb.COPY) for action in plan.actions):
        raise UnsupportedError("a GPU cannot run branches, loops, or sizes that depend on the data")


def _cuda_images(sources: list[str], progress: Progress) -> dict[int, list[bytes]]:
    """A module for each kernel, so that the cache serves every kernel that another model shares."""
    with progress.phase("compile CUDA"):
        kernels = nvrtc.compile_all(sources, usable_cpus(), lambda n: progress.report("compile CUDA", n, len(sources)))
    cubins = {key: [each[n].cubin for each in kernels] for n, key in enumerate(nvrtc.ARCHITECTURES)}
    return cubins | {0: [each[0].ptx for each in kernels]}
