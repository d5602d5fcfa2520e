"""text.json: what generating needs to know of a model, besides its compiled graphs and its tokenizer."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from tensorkiln.core.errors import BundleError
from tensorkiln.text.sampling import Sampling

FILE = "text.json"
FORMAT = "tensorkiln language model"
VERSION = 1
_TRANSFORMERS_TOP_K = 50


@dataclass(frozen=True)
class Settings:
    """The names of its fields are the file's keys, so none may change."""

    context: int
    stop_tokens: list[int] = field(default_factory=list)
    suppressed_tokens: list[int] = field(default_factory=list)
    suppressed_first_tokens: list[int] = field(default_factory=list)
    sampling: Sampling = field(default_factory=Sampling)
    has_tokenizer: bool = False
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The template's variables, such as `bos_token`."""
    has_encoder: bool = False
    start_tokens: list[int] = field(default_factory=list)
    """What the decoder is given first, after an encoder. Any language's token goes in second."""
    language_tokens: dict[str, int] = field(default_factory=dict)
    sample_rate: int | None = None
    """Of an encoder that takes sound."""

    @classmethod
    def from_generation_config(cls, context: int, config: Mapping[str, Any], **others: Any) -> Self:
        """`config` has the keys of transformers' generation_config.json."""
        given = {key: value for key, value in config.items() if value is not None}
        stops = given.get("eos_token_id", [])
        sampling = Sampling(
            temperature=given.get("temperature", 1.0) if given.get("do_sample") else 0.0,
            top_k=given.get("top_k", _TRANSFORMERS_TOP_K if given.get("do_sample") else 0),
            top_p=given.get("top_p", 1.0),
            repetition_penalty=given.get("repetition_penalty", 1.0),
        )
        suppressed, at_first = (list(given.get(key, [])) for key in ("suppress_tokens", "begin_suppress_tokens"))
        stop_tokens = [stops] if isinstance(stops, int) else list(stops)
        return cls(context, stop_tokens, suppressed, at_first, sampling, **others)

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=2).encode() + b"\n"

    @classmethod
    def parse(cls, text: bytes) -> Self:
        try:
            fields = json.loads(text)
            if fields.pop("format") != FORMAT:
                raise ValueError("another format")
            if (version := fields.pop("version")) > VERSION:
                raise BundleError(f"its format is version {version}, newer than {VERSION}: upgrade tensorkiln")
            return cls(**fields | {"sampling": Sampling(**fields["sampling"])})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BundleError(f"{FILE} is damaged: {error}") from error
