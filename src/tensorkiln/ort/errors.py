"""ONNX Runtime's errors. Each is also the one of ours that has the same cause."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln.core.errors import InputError, ModelError, RunError, SymbolicSizeError, UnsupportedError


class Fail(RunError):
    """A run could not give a result."""


class RuntimeException(RunError):
    """The same. Which of them ONNX Runtime raises depends on the operator."""


class InvalidArgument(InputError):
    """A name, a type or a shape is wrong."""


class NoSuchFile(ModelError):
    """The model's file is not there."""


class InvalidProtobuf(ModelError):
    """The file is not an ONNX model."""


class InvalidGraph(ModelError):
    """The model contradicts itself."""


class NotImplemented(UnsupportedError):
    """The model or a setting needs something that is not implemented."""


class EPFail(RunError):
    """Never raised. Programs name it, and the next two, in their handlers."""


class EngineError(RunError):
    pass


class NoModel(ModelError):
    pass


class FailedRun(Fail, InvalidArgument, RuntimeException, RuntimeError):
    """ONNX Runtime raises one of these, depending on the operator and the call. A handler for any must catch it."""


class _BadModel(InvalidGraph, Fail):
    pass


class _Unsupported(NotImplemented, InvalidGraph, Fail):
    pass


class NeedsFixedSizes(_Unsupported):
    pass


@contextmanager
def refusing_as_onnx_runtime() -> Iterator[None]:
    """Around a compile."""
    try:
        yield
    except (NoSuchFile, InvalidProtobuf):
        raise
    except ModelError as error:
        raise _BadModel(_message(error)) from None
    except SymbolicSizeError as error:
        raise NeedsFixedSizes(_message(error)) from None
    except UnsupportedError as error:
        raise _Unsupported(_message(error)) from None


def _message(error: Exception) -> str:
    """The compiler's advice may name an option, such as `outputs=`, that a session does not have."""
    note = "\nSuch options belong to tensorkiln.compile, and not to a session"
    return f"{error}{note if re.search(r'[a-z]s=', str(error)) else ''}"
