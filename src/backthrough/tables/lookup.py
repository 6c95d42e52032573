"""A column is found by the name that a user typed."""

import difflib
import unicodedata
from collections.abc import Iterable

from backthrough.errors import InputError
from backthrough.tables.notes import Repair
from backthrough.wording import counted, listed, quoted


def fold(name: str) -> str:
    """Take off a name the differences that nobody means: case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def match_column(columns: Iterable[str], name: str) -> list[str]:
    """List the column called exactly `name`, or else all that are called so once folded."""
    names = list(columns)
    return [name] if name in names else [other for other in names if fold(other) == fold(name)]


def find_column(columns: Iterable[str], name: str, flag: str = "") -> str:
    """Find the table's own spelling of `name`. `flag`, such as '--target', goes into the refusal."""
    names = list(columns)
    matches = match_column(names, name)
    if len(matches) == 1:
        return matches[0]
    asked = quoted(name) + (f" ({flag})" if flag else "")
    if matches:
        choices = listed(map(quoted, matches))
        raise InputError(f"Column {asked} could be any of {choices}. Give its exact name.")
    nearest = _nearest(names, name)
    hint = f" Did you mean {quoted(nearest)}?" if nearest is not None else ""
    raise InputError(f"There is no column {asked}.{hint} The columns are {listed(map(quoted, names), 12)}.")


def find_columns(columns: Iterable[str], names: Iterable[str], flag: str = "") -> list[str]:
    """Find each name's column, without repeats. 'a,b' is two names unless it is one."""
    known = list(columns)
    found: list[str] = []
    for name in names:
        parts = [name] if match_column(known, name) else name.split(",")
        if not any(match_column(known, part) for part in parts):
            parts = [name]
        found += [find_column(known, part, flag) for part in parts]
    return list(dict.fromkeys(found))


def _nearest(columns: list[str], name: str) -> str | None:
    folded, wanted = {fold(column): column for column in columns}, fold(name)
    # People leave the unit off: 'T' for 'T (degC)'.
    without_unit = [key for key in folded if key.split("(")[0].split("[")[0].strip() == wanted]
    close = difflib.get_close_matches(wanted, folded, n=1, cutoff=0.6)
    containing = [key for key in folded if wanted and wanted in key]
    return next((folded[key] for key in (*without_unit, *close, *containing)), None)


def unique_names(names: Iterable[object], notes: list[str]) -> list[str]:
    """Tidy column names: one line each, none empty and no two alike."""
    unique: dict[str, None] = {}
    renamed = []
    for position, raw in enumerate(names, 1):
        base = " ".join(unicodedata.normalize("NFC", str(raw)).split()) or f"column {position}"
        name, copy = base, 1
        while name in unique:
            copy += 1
            name = f"{base} ({copy})"
        unique[name] = None
        if copy > 1:
            renamed.append(quoted(name))
    if renamed:
        text = f"Renamed {counted(len(renamed), 'column')} whose name was taken: {listed(renamed)}."
        notes.append(Repair(text))
    return list(unique)
