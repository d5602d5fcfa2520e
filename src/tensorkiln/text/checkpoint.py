"""A transformers checkpoint or model as a source."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.text.packages import gist
from tensorkiln.text.settings import Settings
from tensorkiln.text.sources import Imported, chosen_context
from tensorkiln.text.tracing import trace

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
_RESCALED_BY_LENGTH = ("dynamic", "longrope")
"""Rotary embeddings whose frequencies change once a sequence passes the length that the model was trained on."""


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers' warnings and progress bars here are about calls that the user did not make."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        with _quietly():
            yield
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"transformers cannot read {what}: {gist(error)}") from error


def read_model(folder: Path) -> Any:
    """Code from the Hub is never run, be it the checkpoint's own or a kernel."""
    with _reading(str(folder)):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.is_encoder_decoder:
            is_speech = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
            reader = transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
        elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and _is_causal(config):
            reader = transformers.AutoModelForCausalLM
        else:
            raise _is_no_decoder((config.architectures or [config.model_type])[0])
        model, report = reader.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False, use_kernels=False, output_loading_info=True
        )
    if missing := report["missing_keys"]:
        raise ModelError(f"the checkpoint is not a whole {type(model).__name__}: it lacks {min(missing)}")
    return model


def _is_causal(config: Any) -> bool:
    """An encoder such as BERT has a head for generating too, but looks ahead unless it was made a decoder."""
    return type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or bool(getattr(config, "is_decoder", False))


def _is_no_decoder(name: str) -> ModelError:
    return ModelError(f"{name} is not a decoder of text, so it cannot generate")


@contextmanager
def tokenizer_files(tokenizer: Any) -> Iterator[Path]:
    """A folder with the tokenizer as transformers uses it, which may differ from the checkpoint's own files."""
    with tempfile.TemporaryDirectory() as folder:
        with _reading("the tokenizer"):
            if not isinstance(tokenizer, Path):
                tokenizer.save_pretrained(folder)
            elif any((tokenizer / name).exists() for name in _TOKENIZER_FILES):
                transformers.AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False).save_pretrained(folder)
        yield Path(folder)


def origin(model: Any) -> Path | None:
    """The folder that a model was loaded from, be it in the Hub's cache."""
    if not (name := model.name_or_path):
        return None
    try:
        return Path(transformers.utils.cached_file(name, "config.json", local_files_only=True)).parent
    except (OSError, TypeError, ValueError):
        return None


def require_decoder(model: object) -> None:
    if not isinstance(model, transformers.PreTrainedModel):
        raise ModelError(f"a language model is a path, hf:ORG/REPO or a transformers model, not {type(model).__name__}")
    if not (model.can_generate() and (model.config.is_encoder_decoder or _is_causal(model.config))):
        raise _is_no_decoder(type(model).__name__)


@_quietly()
def import_checkpoint(model: Any, context: int | None, has_half_cache: bool) -> Imported:
    model = _private_copy(model)
    context = chosen_context(context, _limit_positions(model))
    generation = model.generation_config.to_dict()
    extractor = _feature_extractor(model)
    details = _decoder_prompt(generation) if model.config.is_encoder_decoder else {}
    settings = Settings.from_generation_config(
        context, generation, sample_rate=extractor and extractor.sampling_rate, **details
    )
    return Imported(settings, *trace(model, context, has_half_cache, extractor))


def _private_copy(model: Any) -> Any:
    """In float32 and for inference. It shares the weights that are float32 already."""
    weights = {id(x): torch.nn.Parameter(x.detach().to("cpu", torch.float32), False) for x in model.parameters()}
    model = copy.deepcopy(model, weights).to("cpu", torch.float32).eval()
    # Tracing cannot follow the loop over the experts that were chosen.
    if model.config._experts_implementation == "eager" and model._can_set_experts_implementation():
        model.set_experts_implementation("grouped_mm")
    return model


def _limit_positions(model: Any) -> int | None:
    """Gives the most that one graph serves, and takes out the rotary embeddings' tests for more."""
    config = model.config.get_text_config(decoder=True)
    names = ("max_target_positions", "max_position_embeddings", "max_seq_len")
    limit: int | None = next((getattr(config, name) for name in names if getattr(config, name, None)), None)
    for module in model.modules():
        if (kind := getattr(module, "rope_type", None)) in _RESCALED_BY_LENGTH:
            limit = config.rope_parameters["original_max_position_embeddings"] if kind == "longrope" else limit
            module.rope_type = "default"
    return limit


def _feature_extractor(model: Any) -> Any:
    """None for a model that reads tokens."""
    if model.main_input_name == "input_ids":
        return None
    if not isinstance(model, transformers.WhisperForConditionalGeneration):
        raise UnsupportedError(
            f"{type(model).__name__} takes {model.main_input_name}, and of such models only Whisper is implemented"
        )
    folder = origin(model)
    if folder and (folder / "preprocessor_config.json").exists():
        with _reading("the feature extractor"):
            return transformers.WhisperFeatureExtractor.from_pretrained(folder)
    return transformers.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)


def _decoder_prompt(generation: dict[str, Any]) -> dict[str, Any]:
    """The settings that say how the decoder starts after an encoder. Whisper is asked to transcribe, without times."""
    languages = generation.get("lang_to_id") or {}
    start = generation.get("decoder_start_token_id")
    tokens = (
        generation.get("bos_token_id") if start is None else start,
        generation.get("forced_bos_token_id"),
        generation["task_to_id"]["transcribe"] if languages else None,
        generation.get("no_timestamps_token_id"),
    )
    if tokens[0] is None:
        raise ModelError("the model's generation_config has no decoder_start_token_id")
    return {
        "has_encoder": True,
        "start_tokens": [token for token in tokens if token is not None],
        "language_tokens": {name.strip("<|>"): token for name, token in languages.items()},
    }
