"""Between text and token ids."""

from collections.abc import Iterable, Iterator, Sequence

from tensorkiln.core.errors import InputError, ModelError
from tensorkiln.text.packages import gist, require

FILE = "tokenizer.json"
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    def __init__(self, definition: bytes) -> None:
        tokenizers = require("tokenizers", "turning text into tokens")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(definition)
        except ValueError as error:
            raise ModelError(f"{FILE} is damaged: {gist(error)}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, adds_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode at character {error.start}") from error
        return list(self._tokenizer.encode(text, add_special_tokens=adds_special_tokens).ids)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of the tokens, in pieces of whole characters.

        A token's text can depend on the one before, as a leading space does. So each piece is decoded with the last.
        """
        earlier, pending = list(after), []
        known = self._tokenizer.decode(earlier)
        for token in tokens:
            pending.append(token)
            text = self._tokenizer.decode(earlier + pending)
            if len(text) > len(known) and not text.endswith(_INCOMPLETE):
                yield text[len(known) :]
                earlier, pending = pending, []
                known = self._tokenizer.decode(earlier)
        if rest := self._tokenizer.decode(earlier + pending)[len(known) :].rstrip(_INCOMPLETE):
            yield rest
