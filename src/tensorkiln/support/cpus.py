"""The CPUs that this process may use."""

from tensorkiln.support.cgroups import cpu_quotas
from tensorkiln.support.system import system

_shares: list[int] = []


def usable_cpus() -> int:
    """The smallest of the affinity mask, the control groups' quota and this process's share."""
    return min([len(system.allowed_cpus()), *cpu_quotas(), *_shares])


def limit_cpus(share: int) -> None:
    """For a process that is one of several jobs. Unlike an affinity mask, this leaves the system to place its work."""
    _shares.append(share)
