"""The errors that users see."""


class TensorkilnError(Exception):
    """The base of every error that tensorkiln raises on purpose."""


class ModelError(TensorkilnError):
    """The source model cannot be read, contradicts itself, or does not fit the compile options."""


class DamagedModelError(ModelError):
    """The fault is in the file itself, so it is reported even if it lies in a branch that no run may take."""


class UnsupportedError(TensorkilnError):
    """The model or target is valid, but needs something that tensorkiln does not implement."""


class SymbolicSizeError(UnsupportedError):
    """What is unsupported is only that a size is symbolic, so fixing the inputs' shapes may be enough."""


class InputError(TensorkilnError):
    """An array or argument passed to a model has the wrong name, type or shape."""


class RunError(TensorkilnError):
    """A run started and could not give a result."""


class BundleError(TensorkilnError):
    """A bundle cannot be written, or is missing, damaged, too new or built for another CPU."""


class ToolchainError(TensorkilnError):
    """The C compiler, the linker or their cache failed."""
