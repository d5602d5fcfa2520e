"""What `offload` may name."""

from tensorkiln.compiler.options import Options
from tensorkiln.compiler.providers.provider import Provider

_BY_NAME: dict[str, type[Provider]] = {}


def providers_for(options: Options) -> list[Provider]:
    return [_BY_NAME[name](options) for name in dict.fromkeys(options.offload or ())]
