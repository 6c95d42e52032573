"""Texts are served to the networks as token states, of which only a batch is in memory at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.batches import by_length
from backthrough.tasks.text.encoder.cache import Cache
from backthrough.tasks.text.encoder.identity import Encoder
from backthrough.tasks.text.encoder.transformer import Encoded, Transformer
from backthrough.tasks.text.tokens import Tokens

_TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class States:
    """These stand in for `Tokens`. A text is encoded when it is first needed, and known by its token ids."""

    cache: Cache
    tokens: Tokens
    held: dict[bytes, Encoded] | None = field(default=None, repr=False)
    """If given, new states stay here and leave no trace in the cache, as suits texts that are read once."""
    named: bool = False
    """The user named the encoder in this very command, so a cluster's worker may fetch it too."""

    @classmethod
    def of(cls, encoder: Encoder, tokens: Tokens, *, named: bool = False, kept: bool = True) -> Self:
        return cls(Cache(encoder), tokens, None if kept else {}, named)

    @property
    def encoder(self) -> Encoder:
        return self.cache.encoder

    @property
    def lengths(self) -> Indices:
        return self.tokens.lengths

    def __len__(self) -> int:
        return len(self.tokens)

    def take(self, rows: Indices) -> Self:
        return replace(self, tokens=self.tokens.take(rows))

    def padded(self, rows: Indices, limit: int) -> tuple[NDArray[np.float16], Indices]:
        """Give (B, T, layers, width) states and the lengths, as `Tokens.padded` gives ids."""
        lengths = np.minimum(self.lengths[rows], limit)
        shape = len(rows), lengths.max(initial=1), len(self.encoder.layers), self.encoder.width
        states = np.zeros(shape, np.float16)
        for at, text in self._encoded(rows):
            states[at, : lengths[at]] = text.states[: lengths[at]]
        return states, lengths

    def means(self) -> NDArray[np.float32]:
        """Give each text's sentence embedding, which for an empty text is zero."""
        width = self.encoder.width * len(self.encoder.conventions.pooling)
        embeddings = np.zeros((len(self), width), np.float32)
        for at, text in self._encoded(np.arange(len(self)), states=False):
            embeddings[at] = text.embedding
        return embeddings

    def transformer(self) -> Transformer:
        if self.named and not self.encoder.is_here:
            self.encoder.confirm(self.encoder.name)
        return self.encoder.load()

    def fill(self, device: str = "cpu") -> Iterator[float]:
        """Encode the texts that the cache lacks. After each batch, yield the share of that work that is done."""
        row_of = {self._key(row): row for row in np.flatnonzero(self.lengths).tolist()}
        self.cache.keep([*row_of] if self.held is None else [])
        rows = np.array([*row_of.values()], np.intp)[self.cache.lacking([*row_of])]
        done, total = 0, self.lengths[rows].sum()
        for batch in by_length(self.lengths[rows], _TOKENS_AT_ONCE):
            encoded = self.transformer().encode(*self.tokens.padded(rows[batch], total), device)
            texts = dict(zip(map(self._key, rows[batch]), encoded, strict=True))
            if self.held is None:
                self.cache.write(texts)
            else:
                self.held.update(texts)
            done += self.lengths[rows[batch]].sum()
            yield done / total
        if self.held is None and total:
            self.cache.keep([])

    def _encoded(self, rows: Indices, *, states: bool = True) -> Iterator[tuple[int, Encoded]]:
        """Yield each text that is not empty, with its place among `rows`."""
        keys = {at: self._key(row) for at, row in enumerate(rows) if self.lengths[row]}

        def look_up() -> dict[bytes, Encoded]:
            return self.cache.read([*keys.values()], states=states) | (self.held or {})

        found = look_up()
        while missing := [at for at, key in keys.items() if key not in found]:
            for _ in self.take(rows[missing]).fill():
                pass
            found |= look_up()
        return ((at, found[key]) for at, key in keys.items())

    def _key(self, row: int) -> bytes:
        start = self.tokens.starts[row]
        return self.cache.key(self.tokens.ids[start : start + self.lengths[row]])
