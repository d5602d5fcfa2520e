"""A conversation with a language model: prompts to tokens, the loop that generates, and tokens to text."""

import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError, RunError
from tensorkiln.text.audio import as_samples
from tensorkiln.text.chat import Message, render
from tensorkiln.text.parts import Parts
from tensorkiln.text.sampling import Sampling, require_count
from tensorkiln.text.sequence import CachedSequence, checked_tokens, require_room

Prompt = str | os.PathLike[str] | Sequence[Message] | Sequence[int] | Array

_DEFAULT_MAX_TOKENS = 512


@dataclass
class Usage:
    """The work of one call of `generate`. A prompt's tokens that were in the cache do not count."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    tokens: int = 0
    steps: int = 0
    """Runs of the decoder on a single token. The first token needs none, and a stop token is not among `tokens`."""
    step_seconds: float = 0.0


@dataclass(frozen=True)
class _Turn:
    max_tokens: int
    sampling: Sampling
    random: np.random.Generator
    usage: Usage


class Session:
    """A sequence with a cache of its own, from `LanguageModel.session`. One thread uses it at a time."""

    def __init__(self, parts: Parts, source: Prompt | None = None) -> None:
        self.usage = Usage()
        self._parts, self._settings = parts, parts.settings
        self._lock = threading.Lock()
        """Without it, a second thread could replace the buffers that a run is writing."""
        self._messages: list[Message] = []
        self._unread: list[int] = []
        """The last token that was generated, which the decoder reads only if more follow."""
        self._sequence = None if parts.encoder else CachedSequence(parts.decoder, parts.settings.context, {})
        if source is not None:
            if not parts.encoder:
                raise InputError("only a model with an encoder takes a source")
            first, *others = self._sources(source)
            if others:
                raise InputError(f"a session's source holds at most {first.size} samples; generate takes any length")
            self._encode(first)

    @property
    def tokens(self) -> tuple[int, ...]:
        """All that were fed, given as prompts or generated."""
        return (*self._sequence.tokens, *self._unread) if self._sequence else ()

    def feed(self, tokens: Iterable[int]) -> Array:
        """Append token ids, and give the logits after the last, as float32[vocabulary]."""
        ids = checked_tokens(tokens, self._parts.decoder.vocabulary)
        with self._lock:
            self.usage = Usage()
            return self._read(ids)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        chat: bool | None = None,
        language: str | None = None,
    ) -> Iterator[str]:
        """The model's answer, in pieces of whole characters. A setting that is None is the model's own.

        The prompt is text, messages or token ids, and follows what the session has seen. With `chat`, which is the
        default for a model that has a chat template, text is the user's next message. A model of speech takes samples
        or a sound file, in the `language` of a code such as "en", or else in the one that it detects.
        """
        for name, count in (("max_tokens", max_tokens), ("seed", seed)):
            require_count(name, 0 if count is None else count)
        if language is not None and language not in (known := self._settings.language_tokens):
            raise InputError(f"the model has no language {language!r}; it has {', '.join(known) or 'none to choose'}")
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": repetition_penalty}
        overrides: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        sampling, tokenizer = replace(self._settings.sampling, **overrides), self._parts.tokenizer
        limit = _DEFAULT_MAX_TOKENS if max_tokens is None else max_tokens
        turn = _Turn(limit, sampling, np.random.default_rng(seed), Usage())

        if self._parts.encoder:
            sources = self._sources(prompt)
            if max_tokens is None and self._settings.sample_rate:
                turn = replace(turn, max_tokens=self._settings.context * len(sources))
            pieces = tokenizer.stream(self._transduce(sources, language, turn))
        elif messages := self._as_messages(prompt, chat):
            pieces = self._answer(messages, self._conversation_tokens(messages), turn)
        else:
            tokens = [*self.tokens, *self._as_tokens(prompt, is_first=not self.tokens)]
            require_room(len(tokens), self._settings.context)
            pieces = tokenizer.stream(self._continue(tokens, turn), after=tokens)
        self.usage = turn.usage
        return pieces

    def _as_messages(self, prompt: Prompt, chat: bool | None) -> list[Message]:
        """Empty if the prompt is not a part of a chat."""
        if isinstance(prompt, str):
            is_chat = self._settings.chat_template is not None if chat is None else chat
            return [{"role": "user", "content": prompt}] if is_chat and prompt else []
        return [*prompt] if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping) else []

    def _conversation_tokens(self, messages: list[Message]) -> list[int]:
        if self._settings.chat_template is None:
            raise InputError("the model has no chat template, so give it plain text")
        text = render(self._settings.chat_template, [*self._messages, *messages], self._settings.special_tokens)
        tokens = self._as_tokens(text, is_first=False)
        require_room(len(tokens), self._settings.context)
        return tokens

    def _as_tokens(self, prompt: Any, is_first: bool) -> list[int]:
        if isinstance(prompt, str) and prompt:
            prompt = self._parts.tokenizer.encode(prompt, adds_special_tokens=is_first)
        return checked_tokens(prompt, self._parts.decoder.vocabulary)

    def _sources(self, prompt: Prompt) -> list[Array]:
        """The encoder's input for each run. Sound takes several, in windows of which silence fills the last."""
        assert self._parts.encoder
        if self._settings.sample_rate is None:
            tokens = self._as_tokens(prompt, is_first=True)
            require_room(len(tokens), self._settings.context)
            return [np.array([tokens], np.int64)]
        samples, window = as_samples(prompt, self._settings.sample_rate), int(self._parts.encoder.inputs[0].shape[1])
        return [*np.pad(samples, (0, -len(samples) % window)).reshape(-1, 1, window)]

    def _encode(self, source: Array) -> CachedSequence:
        assert self._parts.encoder
        encoded = self._parts.encoder.run({self._parts.encoder.inputs[0].name: source})
        self._sequence, self._unread = CachedSequence(self._parts.decoder, self._settings.context, encoded), []
        return self._sequence

    def _answer(self, messages: list[Message], tokens: list[int], turn: _Turn) -> Iterator[str]:
        """An answer that is cut short joins the conversation as far as it got."""
        self._require_latest(turn)
        answer = {"role": "assistant", "content": ""}
        self._messages += [*messages, answer]
        for piece in self._parts.tokenizer.stream(self._continue(tokens, turn)):
            answer["content"] += piece
            yield piece

    def _transduce(self, sources: list[Array], language: str | None, turn: _Turn) -> Iterator[int]:
        settings, languages = self._settings, self._settings.language_tokens
        for source in sources:
            if (left := turn.max_tokens - turn.usage.tokens) == 0:
                return
            start, tokens = time.perf_counter(), list(settings.start_tokens)
            with self._lock:
                self._require_latest(turn)
                sequence = self._encode(source)
                if languages:
                    if language is None:
                        logits = sequence.extend(tokens[:1])
                        language = max(languages, key=lambda code: logits[languages[code]])
                    tokens.insert(1, languages[language])
            turn.usage.prompt_seconds += time.perf_counter() - start
            if settings.sample_rate:  # A window that fills the context must not end those after it.
                left = min(left, settings.context - len(tokens))
            else:
                turn.usage.prompt_tokens += source.size
            yield from self._continue(tokens, replace(turn, max_tokens=left))

    def _continue(self, tokens: list[int], turn: _Turn) -> Iterator[int]:
        """The tokens that follow these, which start at the beginning of the sequence."""
        sequence, settings, usage = self._sequence, self._settings, turn.usage
        assert sequence
        with self._lock:
            self._require_latest(turn)
            start, self._unread = time.perf_counter(), []
            logits = sequence.extend(new := sequence.rewind_for(tokens))
            usage.prompt_tokens += len(new)
            usage.prompt_seconds += time.perf_counter() - start
        logits[settings.suppressed_first_tokens] = -np.inf
        suppressed = np.array(settings.suppressed_tokens, np.intp)
        for count in range(turn.max_tokens):
            with self._lock:
                self._require_latest(turn)
                start = time.perf_counter()
                logits = self._read([]) if count else logits
                logits[suppressed] = -np.inf
                token = turn.sampling.choose(logits, sequence.tokens, turn.random)
                if count:
                    usage.steps += 1
                    usage.step_seconds += time.perf_counter() - start
                if token in settings.stop_tokens:
                    return
                self._unread = [token]
                usage.tokens += 1
            yield token

    def _read(self, tokens: list[int]) -> Array:
        if self._sequence is None:
            raise InputError("the model has an encoder, so its session needs a source: session(source).feed(tokens)")
        logits = self._sequence.extend(self._unread + tokens)
        self._unread = []
        return logits

    def _require_latest(self, turn: _Turn) -> None:
        if self.usage is not turn.usage:
            raise RunError("this answer cannot go on, since its session has been given another prompt")
