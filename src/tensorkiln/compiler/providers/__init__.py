"""What `offload` may name."""

from tensorkiln.compiler.options import Options
from tensorkiln.compiler.providers.cutlass import Cutlass
from tensorkiln.compiler.providers.provider import Provider
from tensorkiln.compiler.providers.tensorrt import TensorRt

_BY_NAME: dict[str, type[Provider]] = {each.name: each for each in (Cutlass, TensorRt)}


def providers_for(options: Options) -> list[Provider]:
    return [_BY_NAME[name](options) for name in dict.fromkeys(options.offload or ())]
