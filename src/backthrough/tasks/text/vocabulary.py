"""Which tokens a model knows, and the pretrained vectors that they start from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from backthrough.tasks.shared.words.pretrained import Pretrained
from backthrough.tasks.shared.words.splitting import split
from backthrough.tasks.shared.words.vector_files import Vectors
from backthrough.tasks.text.tokens import UNKNOWN, Tokens

LEARNED_WIDTH = 64

_MOST_LEARNED = 100_000


@dataclass(frozen=True)
class Vocabulary:
    """Id 0 is for unknown tokens. The ids below `learned` have an embedding that is trained."""

    tokens: list[str]
    learned: int
    vectors: Vectors | None = None
    tokenizer: str | None = None

    @classmethod
    def of(cls, train: Tokens, names: Sequence[str], pretrained: Pretrained | None) -> Self:
        """The tokens that come twice in training, then all others that have a vector.

        Those that come once stay unknown, and so teach the model what to do with a new word.
        """
        counts = np.bincount(train.ids, minlength=len(names))
        common = [names[at] for at in np.flatnonzero(counts > 1).tolist()]
        # An order that the test texts have no say in.
        ranked = sorted(zip((-counts[counts > 1]).tolist(), common, strict=True))
        tokens = ["", *(token for _, token in ranked[:_MOST_LEARNED])]
        if pretrained is None:
            return cls(tokens, len(tokens))
        rows = {token: row for row, token in enumerate(pretrained.tokens) if token}
        every = list(dict.fromkeys([*tokens, *rows]))
        padded = np.concatenate([pretrained.vectors, np.zeros_like(pretrained.vectors[:1])])
        return cls(every, len(tokens), padded[[rows.get(token, -1) for token in every]], pretrained.tokenizer)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    def renumber(self, texts: Tokens, names: Sequence[str]) -> Tokens:
        return texts.renumber([self._ids.get(name, UNKNOWN) for name in names])

    def encode(self, texts: Sequence[str]) -> Tokens:
        return self.renumber(*Tokens.number(split(texts, self.tokenizer)))
