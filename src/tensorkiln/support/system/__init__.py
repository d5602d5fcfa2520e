"""All that differs between Linux, macOS and Windows as hosts. `system` is the one that this process runs on."""

import sys

from tensorkiln.support.system.interface import System

if sys.platform == "win32":
    from tensorkiln.support.system.windows import Windows as _ThisSystem
elif sys.platform == "darwin":
    from tensorkiln.support.system.macos import MacOs as _ThisSystem
else:
    from tensorkiln.support.system.linux import Linux as _ThisSystem

system: System = _ThisSystem()
