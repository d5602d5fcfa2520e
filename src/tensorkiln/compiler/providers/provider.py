"""The interface of a provider: another's code, which takes parts of a model if the user names it in `offload`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from tensorkiln.compiler.options import Options
    from tensorkiln.frontend.protocol import Frontend
    from tensorkiln.fusion.group import Group
    from tensorkiln.graph.graph import Graph
    from tensorkiln.graph.rewrite import NearMiss


@dataclass(frozen=True)
class Provider:
    """It takes whole subgraphs or single kernels. Either way it says why it left out what it might have taken."""

    options: Options
    name: ClassVar[str]

    def take_subgraphs(self, frontend: Frontend, load: Callable[[Frontend], Graph]) -> tuple[Frontend, list[NearMiss]]:
        """The model, with parts that import as `Offloaded` nodes. `load` imports one with the user's options."""
        return frontend, []

    def take_groups(self, groups: Sequence[Group]) -> tuple[Sequence[Group], list[NearMiss]]:
        """The same groups, with its name on those that it has kernels for."""
        return groups, []

    def notices(self) -> dict[str, bytes]:
        """The licences of its code in the library, by the names of their files in the bundle."""
        return {}

    def bundle_files(self, name: str) -> dict[str, bytes]:
        """What a C program needs beside the library of the model with this name, to run its subgraphs.

        A bundle's CMake project includes those whose names end in `.cmake`.
        """
        return {}
