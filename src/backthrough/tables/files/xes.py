"""An event log in XES becomes a table with a row for each event. A trace's attributes are called case:NAME."""

import re
from collections.abc import Iterable
from xml.parsers import expat

import numpy as np
import pandas as pd
import pyarrow as pa

from backthrough.errors import InputError
from backthrough.tables.columns import TEXT
from backthrough.tables.limits import check_shape
from backthrough.tables.lookup import unique_names
from backthrough.tables.table import Table

CASE, EVENT, TIME = "case:concept:name", "concept:name", "time:timestamp"
MOST_DEPTH = 100
MOST_TAG_BYTES = 2**24  # The parser reads an unfinished tag again with each block.
_BATCH = 20_000  # So many events are held as Python's objects.


def is_xes(content: bytes) -> bool:
    head = content[:65536].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return head.startswith(b"<") and bool(re.search(rb"<(\w+:)?log[\s>]", head))


def read_xes(blocks: Iterable[bytes], name: str) -> Table:
    log, fed = _Log(name), 0
    try:
        for block in blocks:
            log.parser.Parse(block)
            if (fed := fed + len(block)) - log.parser.CurrentByteIndex > MOST_TAG_BYTES:
                raise InputError(
                    f"{name} has a tag that is longer than the limit of {MOST_TAG_BYTES >> 20} MiB."
                )
        log.parser.Parse(b"", True)
    except InputError:
        raise
    except (
        expat.ExpatError,
        LookupError,
        ValueError,
    ) as error:  # The last two are for an encoding that it lacks.
        raise InputError(f"{name} is cut off, or is not XML ({error}).") from None
    return log.table()


class _Log:
    def __init__(self, name: str) -> None:
        self.name, self.parser = name, expat.ParserCreate()
        self.parser.StartElementHandler, self.parser.EndElementHandler = self._start, self._end
        # Only a document type can define entities, or name other files.
        self.parser.StartDoctypeDeclHandler = self._refuse_doctype
        self.traces: list[dict[str, str]] = []
        self.events: list[dict[str, str]] = []
        self.batches: list[pa.Table] = []
        self.owners: list[int] = []
        self.lines: list[int] = []
        self.keys: set[str] = set()
        # Each open element has the attributes that its children add to. Those of any other element are not kept.
        self.open: list[dict[str, str] | None] = [None]

    def _refuse_doctype(self, *_: object) -> None:
        raise InputError(
            f"{self.name} has a DOCTYPE, which XES does not need and which is not read. Delete it."
        )

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        parent, depth = self.open[-1], len(self.open)
        own: dict[str, str] | None = None
        if "key" in attributes:
            if parent is not None and "value" in attributes:
                parent[attributes["key"]] = attributes["value"].strip()
        elif (tag := tag.rpartition(":")[2]) == "trace" and depth == 2:
            self.traces.append(own := {})
            check_shape(len(self.traces), 1, self.name)
        elif tag == "event":
            if depth != 3 or parent is None:
                raise InputError(
                    f"{self.name} has an event outside any trace, at line {self.parser.CurrentLineNumber}."
                )
            if len(self.events) == _BATCH:
                self._pack()
            self.events.append(own := {})
            self.owners.append(len(self.traces) - 1)
            self.lines.append(self.parser.CurrentLineNumber)
        if depth > MOST_DEPTH:
            raise InputError(f"{self.name} is nested deeper than the limit of {MOST_DEPTH} levels.")
        self.open.append(own)

    def _end(self, _: str) -> None:
        self.open.pop()

    def _pack(self) -> None:
        self.batches.append(self._columns(self.events, ""))
        self.events = []

    def _columns(self, rows: list[dict[str, str]], prefix: str) -> pa.Table:
        keys = dict.fromkeys([EVENT, *(key for row in rows for key in row)])
        self.keys.update(prefix + key for key in keys)
        check_shape(max(len(self.owners), len(rows)), len(self.keys), self.name)
        return pa.table(
            {prefix + key: pa.array([row.get(key) for row in rows], pa.large_string()) for key in keys}
        )

    def table(self) -> Table:
        if not self.owners:
            raise InputError(f"{self.name} is XML, but holds no trace with an event, as a log in XES does.")
        self._pack()
        # Each trace is a case, also if it has no name or another's.
        names = pd.Series([trace.get(EVENT) or f"trace {at}" for at, trace in enumerate(self.traces, 1)])
        copies = names.groupby(names).cumcount()
        for trace, name, copy in zip(self.traces, names, copies, strict=True):
            trace[EVENT] = f"{name} (trace {copy + 1} of that name)" if copy else name
        parts = (
            self._columns(self.traces, "case:").take(self.owners),
            pa.concat_tables(self.batches, promote_options="default"),
        )
        self.batches.clear()
        notes = ["Read as XES."]
        headings = unique_names([key for part in parts for key in part.column_names], notes)
        columns = (pd.array(column.fill_null(""), dtype=TEXT) for part in parts for column in part.columns)
        frame = pd.DataFrame(dict(zip(headings, columns, strict=True)), copy=False)
        return Table(frame, self.name, notes, np.array(self.lines), "line")
