"""Word vectors in the text formats of word2vec, GloVe and fastText, and in word2vec's binary one."""

import bz2
import gzip
import itertools
import lzma
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from backthrough.errors import InputError
from backthrough.tasks.shared.words.splitting import normalise
from backthrough.wording import listed, quoted

Vectors = NDArray[np.float32]

COMMONEST = 100_000  # words kept for texts to come. These files list the commonest first.
WIDEST = 8192

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_FASTTEXT_MODEL = (793712314).to_bytes(4, "little")
_LONGEST_LINE = 32 * WIDEST
_FORMATS = (
    "Give word2vec, GloVe or fastText vectors: a word and its numbers on each line, or word2vec's .bin."
)


def read_vector_file(path: Path, wanted: Collection[str]) -> tuple[list[str], Vectors]:
    """The commonest words and then all in `wanted`, a line at a time. Of "The" and "the" the first counts."""
    kept: dict[str, Vectors] = {}
    try:
        with _opened(path) as file:
            width, count, records, parse = _layout(file, path.name)
            number = 0
            for number, (raw, numbers) in enumerate(records, 1):
                word = normalise(raw.decode(errors="replace"))
                if word not in kept and (len(kept) < COMMONEST or word in wanted):
                    kept[word] = vector = parse(numbers)
                    if len(vector) != width or not np.isfinite(vector).all():
                        raise InputError(
                            f"Word {number:,} of {path.name}, {quoted(word)}, is not followed by {width} "
                            "numbers. The file is cut off or damaged."
                        )
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} (--vectors) cannot be read: {error}.") from None
    if count not in (None, number):
        raise InputError(f"{path.name} announces {count:,} words and holds {number:,}. It may be cut off.")
    return list(kept), np.stack(list(kept.values()))


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    if path.suffix.lower() != ".zip":
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:
        if len(names := archive.namelist()) != 1:
            raise InputError(f"{path.name} holds {listed(map(quoted, names))}. Unpack it and name one file.")
        with archive.open(names[0]) as file:
            yield file


def _layout(
    file: IO[bytes], name: str
) -> tuple[int, int | None, Iterator[tuple[bytes, bytes]], Callable[[bytes], Vectors]]:
    """The vectors' width, their number if a header gives it, the records, and how to read their numbers."""
    first = file.readline(_LONGEST_LINE).removeprefix(b"\xef\xbb\xbf")
    if first.startswith(_FASTTEXT_MODEL):
        raise InputError(f"{name} is a whole fastText model. Give the .vec file that is published beside it.")
    fields = first.split()
    if len(fields) == 2 and all(field.isdigit() and len(field) < 12 for field in fields):
        count, width = map(int, fields)
        if count and 0 < width <= WIDEST:
            start, sample = file.tell(), file.readline(_LONGEST_LINE).split()[1:]
            file.seek(start)
            if len(sample) >= min(width, 2) and len(_from_text(b" ".join(sample))):
                return width, count, _lines(file, width), _from_text
            return width, count, _binary(file, width), _from_binary
    elif 1 < (width := len(_from_text(b" ".join(fields[1:])))) <= WIDEST:
        return width, None, _lines(itertools.chain([first], file), width), _from_text
    raise InputError(f"{name} (--vectors) does not start like a file of word vectors. {_FORMATS}")


def _lines(lines: Iterator[bytes], width: int) -> Iterator[tuple[bytes, bytes]]:
    for line in map(bytes.rstrip, lines):
        if line.count(b" ") == width:
            word, _, numbers = line.partition(b" ")
            yield word, numbers
        elif line:  # tabs, or one of GloVe's few words with a space in it
            word, *fields = line.rsplit(None, width)
            yield word, b" ".join(fields)


def _binary(file: IO[bytes], width: int) -> Iterator[tuple[bytes, bytes]]:
    while word := b"".join(itertools.takewhile(b" ".__ne__, iter(lambda: file.read(1), b""))).strip():
        yield word, file.read(4 * width)


def _from_text(numbers: bytes) -> Vectors:
    try:
        return np.array(numbers.split(), np.float32)
    except ValueError:
        return np.empty(0, np.float32)


def _from_binary(numbers: bytes) -> Vectors:
    return np.frombuffer(numbers, "<f4", len(numbers) // 4)
