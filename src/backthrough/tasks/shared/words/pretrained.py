"""`--vectors` names a file of word vectors, or a model whose input embeddings serve as such."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from backthrough.errors import InputError
from backthrough.tasks import check_shapes
from backthrough.tasks.shared.words.growth import check_tokenizer
from backthrough.tasks.shared.words.hub import read_model
from backthrough.tasks.shared.words.vector_files import COMMONEST, Vectors, read_vector_file

PRETRAINED_WIDTH = 128

_SPREAD = 0.3  # of a pretrained vector's numbers
_FILE_SUFFIXES = {".txt", ".vec", ".bin", ".gz", ".bz2", ".xz", ".zip", ".tsv", ".csv"}


@dataclass(frozen=True)
class Pretrained:
    tokens: list[str]
    vectors: Vectors
    tokenizer: str | None  # the text of a `tokenizer.json`; None for words

    @classmethod
    def read(cls, source: str, wanted: Iterable[str], width: int | None) -> Self:
        """Read a file, a model's folder or a model's name. Wider vectors keep their principal components.

        A file gives its commonest words and those that are `wanted`.
        """
        path, tokenizer = Path(source).expanduser(), None
        if path.is_file():
            tokens, vectors = read_vector_file(path, set(wanted))
            basis = vectors[:COMMONEST]  # The others depend on the texts, of which some will be tested.
        elif not path.is_dir() and (path.suffix.lower() in _FILE_SUFFIXES or path.is_absolute()):
            raise InputError(f"There is no file or folder {path} (--vectors).")
        else:
            tokens, vectors, tokenizer = read_model(source)
            check_tokenizer(tokenizer)  # A run that could not be opened must not be begun.
            basis = vectors
        if width is not None and width > vectors.shape[1]:
            raise InputError(f"--embedding is {width}, but the vectors have only {vectors.shape[1]} numbers.")
        return cls(tokens, _reduced(vectors, basis, width or PRETRAINED_WIDTH), tokenizer)

    def among(self, wanted: Iterable[str]) -> Self:
        """Give what `read` would for fewer words. A rare word of a test text has no vector, as in a new text."""
        if self.tokenizer is not None or len(self.tokens) <= COMMONEST:
            return self
        words = set(wanted)
        rows = [row for row, token in enumerate(self.tokens) if row < COMMONEST or token in words]
        return replace(self, tokens=[self.tokens[row] for row in rows], vectors=self.vectors[rows])


def check_vectors(
    tokens: list[str], vectors: Vectors | None, tokenizer: str | None, width: int | None = None
) -> None:
    """Refuse stored vectors that do not fit their tokens, and a tokenizer that could swell a text."""
    if tokenizer is not None:
        check_tokenizer(tokenizer)
    if vectors is not None:
        check_shapes({"vectors": vectors}, {"vectors": (len(tokens), width)})


def _reduced(vectors: Vectors, basis: Vectors, width: int) -> Vectors:
    """Centre, project and scale by the statistics of `basis`, which is the first rows."""
    centred, first = vectors - basis.mean(0), slice(len(basis))
    if centred.shape[1] > width:
        _, axes = np.linalg.eigh((centred[first].T @ centred[first]).astype(np.float64))
        centred = centred @ axes[:, : -width - 1 : -1].astype(np.float32)
    # Rounded to the half precision in which a run stores them.
    return np.asarray((centred * (_SPREAD / (centred[first].std() or 1))).astype(np.float16), np.float32)
