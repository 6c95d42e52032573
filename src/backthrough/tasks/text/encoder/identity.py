"""An encoder is known by a checksum of its files.

A run folder may be a stranger's, so the name that it stores is never opened or downloaded. When the user
names a model, its files are listed in the user's own cache under their checksum, and only that list leads
from a run to them.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Self

import msgspec

from backthrough.errors import InputError
from backthrough.files import cache_folder, write_outputs
from backthrough.tasks.shared.words.hub import CONFIG, TOKENIZER, Source
from backthrough.tasks.text.encoder.conventions import Conventions, read_conventions
from backthrough.tasks.text.encoder.transformer import Transformer, require_transformers

_FLAG = "--encoder"
_HUB_NAME = r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?"
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**16)]


@dataclass(frozen=True)
class Encoder:
    """A run stores these facts about its encoder, and none of its weights."""

    name: str
    revision: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{40}\Z")] | None  # A folder has none.
    checksum: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    layers: tuple[int, ...]  # The cells read these. The embeddings are layer 0.
    width: _Size
    most_tokens: _Size
    conventions: Conventions = field(default_factory=Conventions)
    older_keys: bool = True
    """This is false for a stored run whose network was built without the older spellings in `config.json`."""

    @classmethod
    def named(cls, name: str, revision: str | None = None) -> Self:
        """Fetch the model that the user has named, and list its files for later commands."""
        source, files = _fetch(name, revision)
        checksum, conventions = _checksum(files), read_conventions(source)
        model = _load(checksum, files, conventions, True)
        return cls(name, source.revision, checksum, model.layers, model.width, model.most_tokens, conventions)

    @cached_property
    def identity(self) -> bytes:
        """Encoders of one identity give the same states for the same tokens."""
        return msgspec.json.encode([self.checksum, self.conventions, self.older_keys])

    def confirm(self, name: str) -> None:
        """Fetch the model that the user says is this one, at this revision, and refuse any other."""
        if _checksum(_fetch(name, self.revision)[1]) != self.checksum:
            raise InputError(
                f"The files of {name} ({_FLAG}) are not those that the run was trained with, so its models "
                f"would give wrong codes. The run names {self}."
            )

    @property
    def is_here(self) -> bool:
        return self._files() is not None

    def load(self) -> Transformer:
        """Open the model, if the user has named one with this checksum before."""
        require_transformers()
        if (files := self._files()) is None:
            name = self.name if self.revision and re.fullmatch(_HUB_NAME, self.name, re.ASCII) else "FOLDER"
            raise InputError(
                f"This model reads texts through the encoder {self}, which is not known on this machine or has "
                f"moved or changed. Nothing is fetched on a run's word alone: give {_FLAG} {name} once, or use "
                "--model tfidf, which needs no encoder."
            )
        model = _load(self.checksum, files, self.conventions, self.older_keys)
        if (model.layers, model.width, model.most_tokens) != (self.layers, self.width, self.most_tokens):
            raise ValueError("the encoder's sizes are not those of its files")
        return model

    def _files(self) -> tuple[Path, ...] | None:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            files = tuple(
                map(Path, msgspec.json.decode(_list_path(self.checksum).read_bytes(), type=list[str]))
            )
            if _checksum(files) == self.checksum:
                return files
        return None

    def __str__(self) -> str:
        return self.name[:200] + (f" (revision {self.revision[:12]})" if self.revision else "")


def _fetch(name: str, revision: str | None) -> tuple[Source, tuple[Path, ...]]:
    """Give a model at its commit, and its config, tokenizer and weights, which are listed under their checksum."""
    require_transformers()
    source = Source(name, _FLAG, revision)
    config = source.fetch(CONFIG)
    # The hub's cache has a folder for each commit.
    source = replace(source, revision=None if source.is_folder else config.parent.name)
    files = tuple(path.absolute() for path in (config, source.fetch(TOKENIZER), *source.weights()))
    cache_folder("encoders").mkdir(mode=0o700, parents=True, exist_ok=True)
    write_outputs({_list_path(_checksum(files)): json.dumps([*map(str, files)]).encode()})
    return source, files


def _list_path(checksum: str) -> Path:
    return cache_folder("encoders") / f"{checksum}.json"


def _checksum(files: Sequence[Path]) -> str:
    digests = (_digest(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files)
    return hashlib.sha256(b"".join(digests)).hexdigest()


@lru_cache(maxsize=64)
def _digest(path: Path, size: int, changed: int) -> bytes:
    """Hash a file, once for as long as its size and time stay the same."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@lru_cache(maxsize=1)
def _load(checksum: str, files: tuple[Path, ...], conventions: Conventions, older_keys: bool) -> Transformer:
    return Transformer(files, conventions, older_keys)
