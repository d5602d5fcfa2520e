"""What differs between kinds of target, behind one interface."""

from tensorkiln.compiler.backends.backend import Backend
from tensorkiln.compiler.backends.bare_metal import BareMetalBackend
from tensorkiln.compiler.backends.cpu import CpuBackend
from tensorkiln.compiler.backends.gpu import CudaBackend, OpenClBackend
from tensorkiln.core.target import Target

_BY_DEVICE: dict[str, type[Backend]] = {"": CpuBackend, "opencl": OpenClBackend, "cuda": CudaBackend}


def backend_for(target: Target) -> Backend:
    return (BareMetalBackend if target.is_bare_metal else _BY_DEVICE[target.device])(target)
