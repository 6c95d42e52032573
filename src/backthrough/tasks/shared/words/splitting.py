"""A text is split into words in any script, or into the pieces of a pretrained tokenizer."""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import regex
from tokenizers import Tokenizer

# Scripts that put no spaces between words are read a character at a time.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[\p{{L}}\p{{N}}--[{UNSPACED}]]"
WORD = rf"{_LETTER}[{_LETTER}\p{{M}}\u200c\u200d]*"
_TOKEN = regex.compile(rf"(?V1){WORD}(?:'{WORD})*|(?=\S)\X")
_UNSEEN = {ord("’"): "'", ord("´"): "'", 0x00AD: None, 0x200B: " ", 0xFEFF: None}
_TEXTS_AT_ONCE = 10_000


def normalise(text: str) -> str:
    """Without the differences that a reader would not count: case, Unicode form, kinds of apostrophe."""
    return (text if text.isascii() else unicodedata.normalize("NFKC", text.translate(_UNSEEN))).casefold()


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
