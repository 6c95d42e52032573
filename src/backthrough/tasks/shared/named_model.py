"""A pretrained model is known by a checksum of its files.

A run folder may be a stranger's, so the name that it stores is never opened or downloaded. When the user
names a model, its files are listed in the user's own cache under their checksum, and only that list leads
from a run to them.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec

from backthrough.errors import InputError
from backthrough.files import cache_folder, write_outputs
from backthrough.tasks.shared.words.hub import CONFIG, Source

_HUB_NAME = r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?"


@dataclass(frozen=True)
class NamedModel:
    """A run stores these facts about a model, and none of its weights."""

    name: str
    revision: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{40}\Z")] | None  # A folder has none.
    checksum: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]

    flag: ClassVar[str]
    other_files: ClassVar[tuple[str, ...]] = ()  # These count too, beside the config and the weights.

    @classmethod
    def fetch(cls, name: str, revision: str | None = None) -> tuple[Source, str, tuple[Path, ...]]:
        """Give the model that the user has named, at its commit, with its checksum and files, and list those."""
        source = Source(name, cls.flag, revision)
        config = source.fetch(CONFIG)
        # The hub's cache has a folder for each commit.
        source = replace(source, revision=None if source.is_folder else config.parent.name)
        files = tuple(p.absolute() for p in (config, *map(source.fetch, cls.other_files), *source.weights()))
        listing = _list_path(checksum := _checksum(files))
        listing.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_outputs({listing: json.dumps([*map(str, files)]).encode()})
        return source, checksum, files

    def confirm(self, name: str) -> None:
        """Fetch the model that the user says is this one, at this revision, and refuse any other."""
        if self.fetch(name, self.revision)[1] != self.checksum:
            raise InputError(
                f"The files of {name} ({self.flag}) are not those that the run was trained with, so its "
                f"predictions would be wrong. The run names {self}."
            )

    @property
    def is_here(self) -> bool:
        return self._listed() is not None

    def files(self, use: str, otherwise: str) -> tuple[Path, ...]:
        """Find the files, if the user has named a model with this checksum before. The words go into the refusal."""
        if (files := self._listed()) is None:
            name = self.name if self.revision and re.fullmatch(_HUB_NAME, self.name, re.ASCII) else "FOLDER"
            raise InputError(
                f"This model {use} {self}, which is not known on this machine or has moved or changed. Nothing is "
                f"fetched on a run's word alone: give {self.flag} {name} once, or {otherwise}."
            )
        return files

    def _listed(self) -> tuple[Path, ...] | None:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            names = msgspec.json.decode(_list_path(self.checksum).read_bytes(), type=list[str])
            if _checksum(files := tuple(map(Path, names))) == self.checksum:
                return files
        return None

    def __str__(self) -> str:
        return self.name[:200] + (f" (revision {self.revision[:12]})" if self.revision else "")


@contextmanager
def hushed() -> Iterator[None]:
    """Keep `transformers` from drawing a bar, and from listing the weights of heads that are not used."""
    import transformers

    log: Any = transformers.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()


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
