"""Encoded texts wait in an SQLite file in the user's cache, for a limited time and up to a limited size.

Each batch is one transaction, so an interruption loses no more than that, and several processes can share it.
"""

import hashlib
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from backthrough.errors import InputError
from backthrough.files import cache_folder
from backthrough.tasks.text.encoder.identity import Encoder
from backthrough.tasks.text.encoder.transformer import Encoded

MOST_BYTES, MOST_DAYS = 10 * 10**9, 30

_LAYOUT = 2  # Raise this when what is stored for a text changes.
_WAIT_SECONDS = 600
_HALF = np.dtype("<f2")
# Uses have a table of their own, as changing a row would write its states again.
_SCHEMA = """
    PRAGMA page_size = 16384;
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS texts (key BLOB PRIMARY KEY, embedding BLOB, states BLOB);
    CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, time REAL, bytes INTEGER);
"""
_OVER_THE_LIMITS = """
    SELECT key FROM (SELECT key, time, sum(bytes) OVER (ORDER BY time DESC, key) AS newer FROM uses)
    WHERE time < ? OR (newer > ? AND time < ?)
"""


@dataclass(frozen=True)
class Cache:
    encoder: Encoder
    opened: float = field(default_factory=time.time)
    """The texts that were used since then are spared, as a comparison is reading them."""

    @property
    def path(self) -> Path:
        return cache_folder("encoders") / f"texts.{_LAYOUT}.sqlite"

    def key(self, ids: NDArray[np.int32]) -> bytes:
        return hashlib.sha256(self.encoder.identity + ids.astype("<i4").tobytes()).digest()

    def lacking(self, keys: Sequence[bytes]) -> list[bool]:
        with self._open() as base:
            return [not base.execute("SELECT 1 FROM texts WHERE key = ?", [key]).fetchone() for key in keys]

    def read(self, keys: Sequence[bytes], *, states: bool = True) -> dict[bytes, Encoded]:
        """Return those of the texts that are here. Without `states`, only their embeddings are read."""
        shape, found = (-1, len(self.encoder.layers), self.encoder.width), {}
        query = f"SELECT {'states' if states else 'zeroblob(0)'}, embedding FROM texts WHERE key = ?"
        with self._open() as base:
            for key in keys:
                if row := base.execute(query, [key]).fetchone():
                    found[key] = Encoded(
                        np.frombuffer(row[0], _HALF).reshape(shape), np.frombuffer(row[1], _HALF)
                    )
        return found

    def write(self, texts: Mapping[bytes, Encoded]) -> None:
        rows = [
            (key, each.embedding.astype(_HALF).tobytes(), each.states.astype(_HALF).tobytes())
            for key, each in texts.items()
        ]
        uses = [(key, time.time(), len(embedding) + len(states)) for key, embedding, states in rows]
        with self._open() as base, base:
            base.executemany("INSERT OR IGNORE INTO texts VALUES (?, ?, ?)", rows)
            base.executemany("INSERT OR REPLACE INTO uses VALUES (?, ?, ?)", uses)

    def keep(self, keys: Sequence[bytes]) -> None:
        """Mark these texts as used. Drop the others that are too old, and the oldest of too many."""
        now = time.time()
        with self._open() as base, base:
            base.executemany("UPDATE uses SET time = ? WHERE key = ?", [(now, key) for key in keys])
            dropped = base.execute(
                _OVER_THE_LIMITS, [now - MOST_DAYS * 86_400, MOST_BYTES, self.opened]
            ).fetchall()
            for table in ("texts", "uses"):
                base.executemany(f"DELETE FROM {table} WHERE key = ?", dropped)
        for other_layout in set(self.path.parent.glob("*.sqlite")) - {self.path}:
            with suppress(OSError):
                other_layout.unlink()

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(
                sqlite3.connect(self.path, timeout=_WAIT_SECONDS, isolation_level="IMMEDIATE")
            ) as base:
                if not base.execute("PRAGMA table_info(uses)").fetchall():
                    base.executescript(_SCHEMA)
                base.execute("PRAGMA secure_delete = ON")
                yield base
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"The cache of encoded texts, {self.path}, cannot be used: {error}. If it is damaged, delete it with "
                "`backthrough clear-cache`. If the disk is full, make room or set BACKTHROUGH_CACHE to a folder "
                "on another."
            ) from error
