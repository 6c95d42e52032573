"""Encoded texts wait in an SQLite file, one for each encoder, in the user's cache.

Each batch is one transaction, so an interruption loses no more than that, and several processes can share it.
"""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from backthrough.errors import InputError
from backthrough.files import cache_folder
from backthrough.tasks.text.encoder.identity import Encoder
from backthrough.tasks.text.encoder.transformer import Encoded

_LAYOUT = 1  # Raise this when what is stored for a text changes.
_WAIT_SECONDS = 600
_HALF = np.dtype("<f2")


@dataclass(frozen=True)
class Cache:
    encoder: Encoder

    @property
    def path(self) -> Path:
        return cache_folder("encoders") / f"{self.encoder.checksum}.{_LAYOUT}.sqlite"

    def lacking(self, keys: Sequence[bytes]) -> list[bool]:
        with self._open() as base:
            return [not base.execute("SELECT 1 FROM texts WHERE key = ?", [key]).fetchone() for key in keys]

    def read(self, keys: Sequence[bytes], *, states: bool = True) -> dict[bytes, Encoded]:
        """Return those of the texts that are here. Without `states`, only their means are read."""
        shape, found = (-1, len(self.encoder.layers), self.encoder.width), {}
        query = f"SELECT {'states' if states else 'zeroblob(0)'}, mean FROM texts WHERE key = ?"
        with self._open() as base:
            for key in keys:
                if row := base.execute(query, [key]).fetchone():
                    found[key] = Encoded(
                        np.frombuffer(row[0], _HALF).reshape(shape), np.frombuffer(row[1], _HALF)
                    )
        return found

    def write(self, texts: Mapping[bytes, Encoded]) -> None:
        rows = [
            (key, each.mean.astype(_HALF).tobytes(), each.states.astype(_HALF).tobytes())
            for key, each in texts.items()
        ]
        with self._open() as base, base:
            base.executemany("INSERT OR IGNORE INTO texts VALUES (?, ?, ?)", rows)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=_WAIT_SECONDS)) as base:
                base.execute("PRAGMA page_size = 16384")
                base.execute(
                    "CREATE TABLE IF NOT EXISTS texts (key BLOB PRIMARY KEY, mean BLOB, states BLOB)"
                )
                yield base
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"The cache of encoded texts, {self.path}, cannot be used: {error}. If it is damaged, delete it. "
                "If the disk is full, make room or set BACKTHROUGH_CACHE to a folder on another."
            ) from error
