"""Input past these limits is refused. docs/files.md states the same figures."""

from backthrough.errors import InputError

MAX_BYTES = 2**30  # of a file, unpacked
MAX_COLUMNS = 5_000
MAX_ROWS = 20_000_000  # of a table, and of the time grid
MAX_CELLS = 200_000_000  # rows times columns, likewise


def check_bytes(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{name} is larger than the limit of {MAX_BYTES / 2**30:g} GiB, unpacked. "
            "Keep only the columns or the period that you need."
        )


def check_shape(rows: int, columns: int, name: str) -> None:
    sizes = (columns, MAX_COLUMNS, "columns"), (rows, MAX_ROWS, "rows"), (rows * columns, MAX_CELLS, "cells")
    for size, limit, what in sizes:
        if size > limit:
            raise InputError(f"{name} has {size:,} {what}, and the limit is {limit:,}.")
