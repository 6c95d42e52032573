"""The one CSV writer: what it writes opens in a spreadsheet with every text still a text."""

import os
from pathlib import Path
from typing import TextIO

import pandas as pd

from backthrough.figures import spreadsheet_safe
from backthrough.files import write_outputs


def write_csv(frame: pd.DataFrame, destination: str | os.PathLike[str] | TextIO) -> None:
    """Write `frame` without its index, putting an apostrophe before any would-be formula.

    A file is written whole or not at all.
    """
    if isinstance(destination, str | os.PathLike):
        write_outputs({Path(destination): csv_bytes(frame)})
    else:
        spreadsheet_safe(frame).to_csv(destination, index=False, lineterminator="\n")


def csv_bytes(frame: pd.DataFrame) -> bytes:
    """Encode `frame` as UTF-8, with a byte-order mark if it is not plain ASCII, as Excel needs one then."""
    # With CRLF as the terminator the writer also quotes a lone CR inside a text.
    text = spreadsheet_safe(frame).to_csv(index=False, lineterminator="\r\n")
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")
