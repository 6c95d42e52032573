"""A symbol gets its pretrained vector, or else the mean of those of its words or pieces."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from backthrough.tasks.shared.words.pretrained import Pretrained
from backthrough.tasks.shared.words.splitting import normalise, split
from backthrough.tasks.shared.words.vector_files import Vectors


@dataclass(frozen=True)
class SymbolVectors:
    pretrained: Pretrained

    @classmethod
    def read(cls, source: str, symbols: Sequence[str], width: int | None) -> Self:
        return cls(Pretrained.read(source, _words(symbols), width))

    def among(self, symbols: Sequence[str]) -> Self:
        return type(self)(self.pretrained.among(_words(symbols)))

    @property
    def width(self) -> int:
        return int(self.pretrained.vectors.shape[1])

    def of(self, symbols: Sequence[str]) -> Vectors:
        """Give each symbol a row, of zeros if no part of it has a vector."""
        rows, tokenizer, found = self._rows, self.pretrained.tokenizer, []
        # A model marks the beginning of a word by the space before it.
        for symbol, parts in zip(symbols, split([f" {each}" for each in symbols], tokenizer), strict=True):
            whole = tokenizer is None and normalise(symbol) in rows
            found.append([rows[part] for part in ([normalise(symbol)] if whole else parts) if part in rows])
        counts = np.array(list(map(len, found)), np.intp)
        places = (
            np.arange(len(found)).repeat(counts),
            np.array([row for each in found for row in each], np.intp),
        )
        means = sparse.csr_array(
            (1 / counts[places[0]], places), (len(found), len(self.pretrained.vectors)), np.float32
        )
        return np.asarray(means @ self.pretrained.vectors)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {token: row for row, token in enumerate(self.pretrained.tokens)}


def _words(symbols: Sequence[str]) -> list[str]:
    return [*map(normalise, symbols), *(word for each in split(symbols, None) for word in each)]
