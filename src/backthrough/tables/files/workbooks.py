"""One sheet of a workbook becomes a table."""

import io
import re
import zipfile
from collections.abc import Sequence

from python_calamine import CalamineError, CalamineWorkbook

from backthrough.errors import InputError
from backthrough.settings.reading import ReadOptions
from backthrough.tables.columns import as_text
from backthrough.tables.files.body import cut_table
from backthrough.tables.files.cells import Cells, batched
from backthrough.tables.limits import check_shape
from backthrough.tables.lookup import match_column
from backthrough.tables.table import Table
from backthrough.wording import listed, quoted


def read_sheet(content: bytes, name: str, options: ReadOptions, expected: Sequence[str]) -> Table:
    """Read the named sheet of a workbook, or else its largest."""
    sheet = options.sheet
    try:
        _check_dimensions(content, name)
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        titles = book.sheet_names if sheet is None else match_column(book.sheet_names, sheet)
        if not titles:
            sheets = listed(map(quoted, book.sheet_names))
            raise InputError(f"{name} has no sheet {quoted(sheet)} (--sheet). Its sheets are {sheets}.")
        chosen = max(map(book.get_sheet_by_name, titles), key=lambda page: page.height * page.width)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{name} cannot be read as a workbook ({error}).") from None
    check_shape(chosen.height, chosen.width, name)
    notes = [f"Read sheet {quoted(chosen.name)} of the workbook."]
    if others := [quoted(title) for title in titles if title != chosen.name]:
        notes.append(f"That is the largest sheet; --sheet picks {listed(others)} instead.")
    rows = ([_sheet_text(cell) for cell in row] for row in chosen.to_python(skip_empty_area=False))
    table = cut_table(Cells.gather(batched(enumerate(rows, 1)), name), name, notes, options.header, expected)
    table.record(sheet=chosen.name)
    return table


def _sheet_text(value: object) -> str:
    """A real number 1.234 gets a zero, as the text '1.234' may be a thousand and more."""
    text = as_text(value)
    return text + "0" if isinstance(value, float) and text[-4:-3] == "." and "e" not in text else text


def _check_dimensions(content: bytes, name: str) -> None:
    """One forgotten cell in a far corner would make the library allocate the whole rectangle."""
    if not content.startswith(b"PK"):
        return
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for member in archive.namelist():
            if member.startswith("xl/worksheets/") and member.endswith(".xml"):
                with archive.open(member) as page:
                    corner = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', page.read(4096))
                if corner:
                    columns = sum((letter - 64) * 26**i for i, letter in enumerate(corner[1][::-1]))
                    check_shape(int(corner[2]), columns, f"A sheet of {name}")
