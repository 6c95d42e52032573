"""A text's words are counted and found, and its tokens are numbered."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import regex
from numpy.typing import NDArray

from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.tasks.shared.ragged import Ragged
from backthrough.tasks.shared.words.splitting import UNSPACED, WORD, normalise

UNKNOWN = 0  # the id of a token outside the vocabulary, and of padding

_COUNTED = regex.compile(rf"(?V1){WORD}(?:['\-.,]{WORD})*|[\p{{L}}&&[{UNSPACED}]]")
_AS_WRITTEN = regex.compile(rf"[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]+")


def are_written(texts: Sequence[str]) -> Codes:
    """Mark the texts that hold anything visible."""
    return np.array([bool(normalise(text).strip()) for text in texts], bool)


def count_words(text: str) -> int:
    """Words as a person counts them: "well-known" is one, and a full stop is none."""
    return len(_COUNTED.findall(normalise(text)))


def word_spans(text: str, limit: int) -> list[tuple[int, int]]:
    """Where the text's first words lie, each with its punctuation."""
    return [match.span() for match in itertools.islice(_AS_WRITTEN.finditer(text), limit)]


@dataclass(frozen=True)
class Tokens(Ragged):
    """Texts as ids, end to end."""

    ids: NDArray[np.int32]
    lengths: Indices

    @classmethod
    def number(cls, texts: Iterable[list[str]]) -> tuple[Self, list[str]]:
        """Give each distinct token an id. Returns the texts, and the token of each id."""
        numbers: dict[str, int] = defaultdict(itertools.count().__next__)
        lengths = []

        def each_token() -> Iterator[int]:
            for text in texts:
                lengths.append(len(text))
                yield from map(numbers.__getitem__, text)

        return cls(np.fromiter(each_token(), np.int32), np.array(lengths, np.intp)), list(numbers)

    def __len__(self) -> int:
        return len(self.lengths)

    def renumber(self, new_ids: Sequence[int]) -> Self:
        return replace(self, ids=np.array(new_ids, np.int32)[self.ids])

    def take(self, rows: Indices) -> Self:
        return replace(self, ids=self.ids[self.rows_of(rows)], lengths=self.lengths[rows])

    def padded(self, rows: Indices, limit: int) -> tuple[Indices, Indices]:
        """Give (B, T) ids of each text's first `limit` tokens, and the lengths."""
        lengths = np.minimum(self.lengths[rows], limit)
        steps = np.arange(lengths.max(initial=1))
        real = steps < lengths[:, None]
        ids = np.full(real.shape, UNKNOWN, np.intp)
        ids[real] = self.ids[(self.starts[rows, None] + steps)[real]]
        return ids, lengths
