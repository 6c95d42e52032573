"""Bytes become text."""

import codecs
import re

import charset_normalizer

from backthrough.errors import InputError
from backthrough.tables.limits import check_bytes
from backthrough.wording import quoted

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def decode(content: bytes, name: str, encoding: str | None, notes: list[str]) -> tuple[str, str]:
    """Return the text, and the name of its encoding. Only a reader can tell whether a legacy one is right."""
    try:
        allowed = _ENCODINGS if encoding is None else [codecs.lookup(encoding).name.removesuffix("-sig")]
    except (LookupError, ValueError):
        raise InputError(f"--encoding {quoted(encoding)} is unknown. Try utf-8, cp1252 or cp1251.") from None
    # Numbers and symbols are noise by the library's measure of prose, so that measure is turned off.
    match = charset_normalizer.from_bytes(
        content, cp_isolation=allowed, threshold=100, steps=1, chunk_size=1, preemptive_behaviour=False
    ).best()
    if match is None:
        raise InputError(
            f"{name} is binary, or text that is not in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. "
            "If it is text, name its encoding with --encoding."
        )
    text = str(match)
    if encoding is None and match.encoding == "cp1252" and (first := re.search(r"[^\x00-\x7f]", text)):
        words = re.findall(r"[^\s,;|\"]+", text[max(0, first.start() - 20) : first.end() + 2000])
        word = max(words, key=lambda word: len(word.encode()) - len(word), default=first[0])
        notes.append(
            f"{name} is not Unicode. As Windows-1252 it has {quoted(word)}; if that is garbled, "
            "name the file's encoding, as in --encoding cp1251."
        )
    return text, codecs.lookup(match.encoding).name.upper()


def plain_lines(decoded: str, name: str) -> bytes:
    """Give the text plain line ends, in UTF-8 for Arrow."""
    # NULs pad fixed-width exports and the files of loggers that lost power; ^Z ends DOS files.
    text = decoded.encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\0", b"")
    text = text.removesuffix(b"\x1a")
    check_bytes(len(text), name)
    if len(re.findall(rb"[\x01-\x08\x0e-\x1a]", text[:4096])) > len(text[:4096]) / 20:
        raise InputError(f"{name} is a binary file, not a table.")
    return text
