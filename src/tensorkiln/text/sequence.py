"""Tokens that a decoder has read, with their cache."""

from collections.abc import Iterable, Mapping, Sequence
from operator import index

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError
from tensorkiln.text.decoder import CHUNK, Decoder, KeyValueCache


class CachedSequence:
    def __init__(self, decoder: Decoder, context: int, encoded: Mapping[str, Array]) -> None:
        self._decoder, self._context = decoder, context
        self._cache = KeyValueCache(decoder, encoded)
        self.tokens: list[int] = []
        """The cache is valid for these. So shortening the list takes tokens back."""

    def extend(self, tokens: Sequence[int]) -> Array:
        """The logits after the last token. If this fails or is interrupted, none has been added."""
        start = len(self.tokens)
        require_room(start + len(tokens), self._context)
        self._cache.reserve(start, start + len(tokens), self._context)
        for offset in range(0, len(tokens), CHUNK):
            logits = self._decoder.step(self._cache, start + offset, tokens[offset : offset + CHUNK])
        self.tokens += tokens
        return logits

    def rewind_for(self, tokens: Sequence[int]) -> Sequence[int]:
        """Keeps the start that it shares with `tokens`, and gives the rest. That has their last one, for its logits."""
        pairs = zip(self.tokens, tokens[:-1], strict=False)
        shared = next((n for n, (ours, theirs) in enumerate(pairs) if ours != theirs), len(tokens) - 1)
        del self.tokens[shared:]
        return tokens[len(self.tokens) :]


def require_room(length: int, context: int) -> None:
    if length > context:
        raise InputError(f"the context is full: it holds {context} tokens, and this needs {length}")


def checked_tokens(tokens: Iterable[int], vocabulary: int) -> list[int]:
    try:
        ids = [*map(index, tokens)]
    except TypeError as error:
        raise InputError(f"tokens must be a flat sequence of ints: {error}") from error
    if not ids:
        raise InputError("the prompt is empty")
    for token in (min(ids), max(ids)):
        if not 0 <= token < vocabulary:
            raise InputError(f"the token {token} is out of range: the model has 0 to {vocabulary - 1}")
    return ids
