"""Text from language models. Loading and running a saved one needs neither the compiler nor PyTorch."""

from tensorkiln.text.language_model import LanguageModel, compile, load
from tensorkiln.text.session import Session

__all__ = ["LanguageModel", "Session", "compile", "load"]
