"""How the reports see a fused group: which members matter, and what it is called."""

from collections.abc import Sequence

from tensorkiln.fusion.group import Group, reduces
from tensorkiln.ops.primitives.reindex import Reindex

_MOST_OPERATIONS = 3


def kernel_names(groups: Sequence[Group]) -> dict[Group, str]:
    """Such as `12:conv+add+relu`. The number is the one that a dump of the groups shows."""
    return {group: f"{number}:{_summary(group)}" for number, group in enumerate(groups)}


def _summary(group: Group) -> str:
    """Index maps are mentioned only where there is nothing else."""
    members = (*filter(reduces, group.members), *group.epilogue) if group.anchor else group.members
    telling = [value for value in members if not isinstance(value.op, Reindex)]
    names = list(dict.fromkeys(value.op.name for value in telling or members))
    return "+".join(names[:_MOST_OPERATIONS])
