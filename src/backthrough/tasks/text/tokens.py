"""From texts to tokens: words in any script, or the pieces of a pretrained tokenizer."""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
import regex
from numpy.typing import NDArray
from tokenizers import Tokenizer

from backthrough.tasks.shared.arrays import Codes, Indices

UNKNOWN = 0  # the id of a token outside the vocabulary, and of padding

# Scripts that put no spaces between words are read a character at a time.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[\p{{L}}\p{{N}}--[{_UNSPACED}]]"
_WORD = rf"{_LETTER}[{_LETTER}\p{{M}}\u200c\u200d]*"
_TOKEN = regex.compile(rf"(?V1){_WORD}(?:'{_WORD})*|(?=\S)\X")
_COUNTED = regex.compile(rf"(?V1){_WORD}(?:['\-.,]{_WORD})*|[\p{{L}}&&[{_UNSPACED}]]")
_AS_WRITTEN = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\s{_UNSPACED}]+")
_UNSEEN = {ord("’"): "'", ord("´"): "'", 0x00AD: None, 0x200B: " ", 0xFEFF: None}
_TEXTS_AT_ONCE = 10_000


def normalise(text: str) -> str:
    """Without the differences that a reader would not count: case, Unicode form, kinds of apostrophe."""
    return (text if text.isascii() else unicodedata.normalize("NFKC", text.translate(_UNSEEN))).casefold()


def are_written(texts: Sequence[str]) -> Codes:
    """Mark the texts that hold anything visible."""
    return np.array([bool(normalise(text).strip()) for text in texts], bool)


def count_words(text: str) -> int:
    """Words as a person counts them: "well-known" is one, and a full stop is none."""
    return len(_COUNTED.findall(normalise(text)))


def word_spans(text: str, limit: int) -> list[tuple[int, int]]:
    """Where the text's first words lie, each with its punctuation."""
    return [match.span() for match in itertools.islice(_AS_WRITTEN.finditer(text), limit)]


def split(texts: Sequence[str], tokenizer: str | None) -> Iterator[list[str]]:
    """Each text's tokens: words, marks and emoji, or those of a `tokenizer.json` if its content is given."""
    if tokenizer is None:
        yield from (_TOKEN.findall(normalise(text)) for text in texts)
        return
    pieces = _pieces(tokenizer)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        yield from pieces.split(list(texts[start : start + _TEXTS_AT_ONCE]))


class Pieces:
    """A `tokenizer.json` that adds, pads and cuts nothing, and reads "[SEP]" in a text as ordinary writing.

    The `tokenizers` library changed its interface at 1.0. Both are served, as `transformers` needs the older.
    """

    def __init__(self, tokenizer: str) -> None:
        self._tokenizer: Any = Tokenizer.from_str(tokenizer)
        self._options: dict[str, bool | None] = {"add_special_tokens": False}
        if hasattr(self._tokenizer, "compile"):
            self._tokenizer = self._tokenizer.compile()
            self._options |= {"encode_special_tokens": True, "padding": None, "truncation": None}
        else:
            self._tokenizer.encode_special_tokens = True
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def split(self, texts: list[str]) -> Iterator[list[str]]:
        for encoding in self._tokenizer.encode_batch(texts, **self._options):
            yield list(map(self._tokenizer.id_to_token, encoding.ids))


_pieces = lru_cache(maxsize=1)(Pieces)


@dataclass(frozen=True)
class Tokens:
    """Texts as ids, end to end."""

    ids: NDArray[np.int32]
    starts: Indices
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

        return cls.of(np.fromiter(each_token(), np.int32), np.array(lengths, np.intp)), list(numbers)

    @classmethod
    def of(cls, ids: NDArray[np.int32], lengths: Indices) -> Self:
        return cls(ids, np.cumsum(lengths) - lengths, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def renumber(self, new_ids: Sequence[int]) -> Self:
        return self.of(np.array(new_ids, np.int32)[self.ids], self.lengths)

    def take(self, rows: Indices) -> Self:
        lengths = self.lengths[rows]
        shift = self.starts[rows] - (np.cumsum(lengths) - lengths)
        return self.of(self.ids[np.repeat(shift, lengths) + np.arange(lengths.sum())], lengths)

    def padded(self, rows: Indices, limit: int, *, last: int | None = None) -> tuple[Indices, Indices]:
        """(B, T) ids and the lengths: of each text its first `limit` tokens, or the `last` few of those."""
        ends = np.minimum(self.lengths[rows], limit)
        lengths = ends if last is None else np.minimum(ends, last)
        steps = np.arange(lengths.max(initial=1))
        real = steps < lengths[:, None]
        ids = np.full(real.shape, UNKNOWN, np.intp)
        ids[real] = self.ids[((self.starts[rows] + ends - lengths)[:, None] + steps)[real]]
        return ids, lengths
