"""What a bound operator is lowered to."""

from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.kernel_cache import KernelCompiler
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import find_target


def loop_nests(bound, target="x86_64-linux:avx2"):
    options = Options(target=target)
    compiler = KernelCompiler(backend_for(find_target(target)), options.techniques, {})
    return compiler.loop_nests(compiler.compile(optimize(bound, options, Progress()).groups))
