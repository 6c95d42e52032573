"""Which tokens a model knows, and the pretrained vectors that they start from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from backthrough.errors import InputError
from backthrough.tasks.text.growth import check_tokenizer
from backthrough.tasks.text.hub import read_model
from backthrough.tasks.text.tokens import UNKNOWN, Tokens, split
from backthrough.tasks.text.vector_files import Vectors, read_vector_file

LEARNED_WIDTH = 64
PRETRAINED_WIDTH = 128

_MOST_LEARNED = 100_000
_SPREAD = 0.3  # of a pretrained vector's numbers
_FILE_SUFFIXES = {".txt", ".vec", ".bin", ".gz", ".bz2", ".xz", ".zip", ".tsv", ".csv"}


@dataclass(frozen=True)
class Pretrained:
    tokens: list[str]
    vectors: Vectors
    tokenizer: str | None  # the text of a `tokenizer.json`; None for words

    @classmethod
    def read(cls, source: str, texts: Sequence[str], width: int | None) -> Self:
        """From a file, a model's folder or a model's name. Wider vectors keep their principal components."""
        path, tokenizer = Path(source).expanduser(), None
        if path.is_file():
            wanted: Collection[str] = {word for words in split(texts, None) for word in words}
            tokens, vectors = read_vector_file(path, wanted)
        elif not path.is_dir() and (path.suffix.lower() in _FILE_SUFFIXES or path.is_absolute()):
            raise InputError(f"There is no file or folder {path} (--vectors).")
        else:
            tokens, vectors, tokenizer = read_model(source)
            check_tokenizer(tokenizer)  # A run that could not be opened must not be begun.
        if width is not None and width > vectors.shape[1]:
            raise InputError(f"--embedding is {width}, but the vectors have only {vectors.shape[1]} numbers.")
        return cls(tokens, _reduced(vectors, width or PRETRAINED_WIDTH), tokenizer)


def _reduced(vectors: Vectors, width: int) -> Vectors:
    centred = vectors - vectors.mean(0)
    if centred.shape[1] > width:
        _, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64))
        centred = centred @ axes[:, : -width - 1 : -1].astype(np.float32)
    # Rounded to the half precision in which a run stores them.
    return np.asarray((centred * (_SPREAD / (centred.std() or 1))).astype(np.float16), np.float32)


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
