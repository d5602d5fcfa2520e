"""What a language model is made of, in memory and in a folder."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from tensorkiln.core.errors import BundleError, InputError
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.manifest import FILE as MANIFEST_FILE
from tensorkiln.runtime.manifest import Manifest
from tensorkiln.runtime.model import Model
from tensorkiln.support.atomic import replacing_folder
from tensorkiln.text.decoder import Decoder
from tensorkiln.text.settings import FILE as SETTINGS_FILE
from tensorkiln.text.settings import Settings
from tensorkiln.text.tokenizer import FILE as TOKENIZER_FILE
from tensorkiln.text.tokenizer import Tokenizer

DECODER, ENCODER = "decoder", "encoder"
"""The names of the bundles, and of their folders."""


@dataclass(frozen=True)
class Parts:
    settings: Settings
    decoder: Decoder
    encoder: Model | None
    tokenizer_definition: bytes | None = field(repr=False)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.tokenizer_definition is None:
            raise InputError("the model has no tokenizer: compile it with one, or give token ids to session().feed")
        return Tokenizer(self.tokenizer_definition)

    @classmethod
    def read(cls, folder: Path, threads: int | None, maps_weights: bool) -> Self:
        try:
            settings = Settings.parse((folder / SETTINGS_FILE).read_bytes())
            tokenizer = (folder / TOKENIZER_FILE).read_bytes() if settings.has_tokenizer else None
        except OSError as error:
            raise BundleError(f"cannot load the language model {folder}: {error.filename}: {error.strerror}") from error
        except BundleError as error:
            raise BundleError(f"cannot load the language model {folder}: {error}") from error
        encoder = Model(Bundle.read(folder / ENCODER, maps_weights), threads) if settings.has_encoder else None
        return cls(settings, Decoder(Bundle.read(folder / DECODER, maps_weights), threads), encoder, tokenizer)

    def save(self, path: str | os.PathLike[str]) -> None:
        folder = Path(os.path.realpath(path))
        kept = files_to_keep(path)
        if self.tokenizer_definition is not None and TOKENIZER_FILE in kept:
            raise BundleError(f"cannot save the language model to {path}: that would replace your {TOKENIZER_FILE}")
        try:
            with replacing_folder(folder, kept) as staging:
                (staging / SETTINGS_FILE).write_bytes(self.settings.to_json())
                if self.tokenizer_definition is not None:
                    (staging / TOKENIZER_FILE).write_bytes(self.tokenizer_definition)
                self.decoder.save(staging / DECODER)
                if self.encoder:
                    self.encoder.save(staging / ENCODER)
        except OSError as error:
            raise BundleError(f"cannot save the language model to {path}: {error.strerror}") from error


def is_saved_model(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(Path(path, SETTINGS_FILE))


def files_to_keep(path: str | os.PathLike[str]) -> set[str]:
    """What the user has added to the language model that a save replaces. Refuses any other folder."""
    folder = Path(path)
    try:
        if not folder.exists():
            return set()
        if folder.samefile("."):
            raise BundleError("saving replaces the folder, so it cannot be the current one")
        if not os.listdir(folder):
            return set()
        if not is_saved_model(folder):
            raise BundleError("the folder is neither empty nor a saved language model")
        earlier = Settings.parse((folder / SETTINGS_FILE).read_bytes())
        own = {Path(SETTINGS_FILE), Path(TOKENIZER_FILE)} if earlier.has_tokenizer else {Path(SETTINGS_FILE)}
        for bundle in (DECODER, ENCODER):
            if (manifest := folder / bundle / MANIFEST_FILE).exists():
                own |= {Path(bundle, name) for name in Manifest.parse(manifest.read_bytes()).file_names}
        files = {file.relative_to(folder) for file in folder.rglob("*") if file.is_symlink() or not file.is_dir()}
        return set(map(str, files - own))
    except (OSError, BundleError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise BundleError(f"cannot save the language model to {path}: {reason}") from error
