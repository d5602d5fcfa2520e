"""Many kernels in one library, since starting the C compiler costs more than a small kernel does."""

from kernel.direct_calls import CompiledKernel
from tensorkiln.codegen.functions import c_function
from tensorkiln.codegen.text import prelude
from tensorkiln.compiler.bundling import load_kernels
from tensorkiln.core.target import host
from tensorkiln.kernel.lowering import lower


class PendingKernel(CompiledKernel):
    """Lowered and printed, and callable once it has been through `build_together`."""

    def __init__(self, schedule):
        self.kernel, self.output = lower(schedule), schedule.output
        self.functions = [c_function(function, "test") for function in self.kernel.functions]


def build_together(kernels, target=None):
    texts = {function.symbol: function.text for kernel in kernels for function in kernel.functions}
    library = load_kernels(prelude() + "\n".join(texts.values()), target or host())
    for kernel in kernels:
        kernel.library = library
