"""What an operator is lowered to."""

from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.kernel_cache import KernelCompiler
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.core.indexing import flatten
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import find_target
from tensorkiln.kernel.copying import copied
from tensorkiln.lang.calls import spelled_out
from tensorkiln.schedules.cpu.automatic import Automatic
from tensorkiln.schedules.family import Epilogue


def automatic_family(algorithm, target):
    """For the first result, stored densely."""
    result = copied(algorithm.results[0], {}, spelled_out)
    return Automatic(target, Epilogue(lambda at, value: (value, flatten(at, result.shape)), 0), result, None)


def loop_nests(bound, target="x86_64-linux:avx2"):
    options = Options(target=target)
    compiler = KernelCompiler(backend_for(find_target(target)), options.techniques, {})
    return compiler.loop_nests(compiler.compile(optimize(bound, options, Progress()).groups))
