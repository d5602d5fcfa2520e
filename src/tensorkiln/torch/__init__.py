"""PyTorch: operators of `tensorkiln.lang` as custom operators. Importing this needs the `torch` extra."""

from tensorkiln.torch.operators import custom_op

__all__ = ["custom_op"]
