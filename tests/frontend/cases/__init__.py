"""Small models that are easy to compile wrongly. Importing a module registers its cases."""

from frontend.cases import corners, numbers, rewrites, structure
from frontend.cases.common import CASES

__all__ = ["CASES", "corners", "numbers", "rewrites", "structure"]
