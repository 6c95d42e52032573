"""A page on disk: one tidy CSV a figure, and an index that says how to draw them."""

import hashlib
import io
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd

from backthrough.errors import InputError
from backthrough.figures import kinds
from backthrough.figures.kinds import Figure, Page, Section
from backthrough.files import check_plain, checksum, read_plain, write_whole

FOLDER = "figures"
INDEX = "index.json"

_KINDS: dict[str, type[Figure]] = {
    kind.__name__.lower(): kind
    for kind in (
        kinds.Lines,
        kinds.Points,
        kinds.Bars,
        kinds.Intervals,
        kinds.Heatmap,
        kinds.Table,
        kinds.Passages,
    )
}
# A spreadsheet runs a cell that starts with one of these. The apostrophe that disarms them is in
# the list too, so that taking one off always gives the original back.
_ARMED = ("=", "+", "-", "@", "\t", "\r", "'")


def spreadsheet_safe(frame: pd.DataFrame) -> pd.DataFrame:
    """A copy in which no text or heading would be taken for a formula. Numbers are unchanged."""
    safe = frame.copy()
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind == "O":
            safe.isetitem(position, frame.iloc[:, position].astype(object).map(_disarm).array)
    return safe.rename(columns=_disarm)


def _disarm(value: Any) -> Any:
    return "'" + value if isinstance(value, str) and value.startswith(_ARMED) else value


def save_page(page: Page, run_folder: Path) -> None:
    _check_names([figure.name for section in page.sections for figure in section.figures])
    folder = run_folder / FOLDER
    check_plain(folder)
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[Path, bytes] = {}

    def store(figure: Figure) -> dict[str, Any]:
        files[folder / f"{figure.name}.csv"], spec = _stored(figure)
        return spec

    sections = [_fields(section) | {"figures": [*map(store, section.figures)]} for section in page.sections]
    index = json.loads(json.dumps(_fields(page) | {"sections": sections}))
    sealed = json.dumps(index | {"sha256": checksum(index)}, indent=1, ensure_ascii=False)
    write_whole(files | {folder / INDEX: sealed.encode()})


def load_page(run_folder: Path) -> Page:
    folder = run_folder / FOLDER
    try:
        check_plain(folder)
        index = json.loads(read_plain(folder / INDEX))
        if index.pop("sha256", None) not in (checksum(index), None):  # Older indexes have no checksum.
            raise ValueError(f"{INDEX} has been changed")
        _check_names([spec["name"] for section in index["sections"] for spec in section["figures"]])
        sections = [
            Section(**section | {"figures": [_load(spec, folder) for spec in section["figures"]]})
            for section in index["sections"]
        ]
        return Page(**index | {"sections": sections})
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"The report's figures in {folder} are missing or damaged ({error}). "
            "Repeat the comparison's command: it draws them again without training."
        ) from error


def read_csv(run_folder: Path, name: str) -> bytes:
    """Give the file of a figure that `load_page` has checked."""
    return read_plain(run_folder / FOLDER / f"{name}.csv")


def _check_names(names: list[str]) -> None:
    for name in names:
        kinds.check_name(name)
    if len(set(names)) < len(names):
        raise ValueError(f"two figures share a name among {sorted(names)}")


def _fields(item: Figure | Section | Page) -> dict[str, Any]:
    return {spec.name: getattr(item, spec.name) for spec in fields(item)}


def _stored(figure: Figure) -> tuple[bytes, dict[str, Any]]:
    """Return a figure's CSV and its entry in the index."""
    data = figure.data.infer_objects()
    # The mark at the start makes Excel read UTF-8. With CRLF line ends, a lone CR in a text gets quoted.
    content = spreadsheet_safe(data).to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig")
    columns = {str(name): dtype.kind for name, dtype in data.dtypes.items()}
    layout = {"columns": columns, "sha256": _checksum(content)}
    return content, {"kind": type(figure).__name__.lower()} | _fields(figure) | {"data": layout}


def _load(spec: dict[str, Any], folder: Path) -> Figure:
    path = folder / f"{spec['name']}.csv"
    content, columns = read_plain(path), spec["data"]["columns"]
    if _checksum(content) != spec["data"]["sha256"]:
        raise ValueError(f"{path.name} has been changed")
    cells = pd.read_csv(io.BytesIO(content), dtype=str, na_filter=False, skip_blank_lines=False)
    cells.columns = list(columns)
    data = pd.DataFrame({name: _parse(cells[name], kind) for name, kind in columns.items()})
    options = {key: value for key, value in spec.items() if key not in ("kind", "data")}
    return _KINDS[spec["kind"]](**options, data=data)


def _checksum(content: bytes) -> str:
    """Line endings do not count, as version control may change them."""
    return hashlib.sha256(content.replace(b"\r", b"")).hexdigest()


def _parse(cells: "pd.Series[str]", kind: str) -> "pd.Series[Any]":
    """`kind` is NumPy's letter for the type that the column had."""
    if kind in "iuf":
        return pd.to_numeric(cells.mask(cells == ""))
    if kind == "b":
        return cells.str.lower() == "true"
    if kind == "M":  # keep the clock time: a chart's axis has no time zone
        clock = cells.str.replace(r"[+-]\d\d:\d\d$", "", regex=True)
        return pd.to_datetime(clock.mask(clock == ""), format="ISO8601")
    return cells.str.removeprefix("'")
