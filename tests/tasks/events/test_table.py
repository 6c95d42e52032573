import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import backthrough as bt
from backthrough.settings.events import EventsSettings
from backthrough.tasks.events import EventsTask
from backthrough.tasks.events.reading import read_training

LOG = """case,activity,when
A7,open,2024-03-13 09:00:00
B1,open,2024-03-13 09:30:00
A7,NA,2024-03-13 10:00:00
A7,close,2024-03-13 10:00:00
B1,007,2024-03-14 09:30:00
"""
CASES = {"A7": [("open", 0), ("NA", 1), ("close", 1)], "B1": [("open", 0.5), ("007", 24.5)]}
HEADER, *ROWS = LOG.splitlines()


def read(data, notes=None, **options):
    settings = EventsSettings(**{"id": "case", "event": "activity"} | options)
    return read_training(data, settings, [] if notes is None else notes)


def cases(corpus):
    hours = np.zeros(corpus.size) if corpus.times is None else (corpus.times - corpus.times.min()) / 3600
    steps = pd.Series(
        [(corpus.events[code], hour) for code, hour in zip(corpus.on.indices, hours, strict=True)]
    )
    return {name: steps[corpus.owner == at].tolist() for at, name in enumerate(corpus.names)}


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "log.csv").write_text(text, "utf-8")
        return tmp_path / "log.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        "\n".join([HEADER, *reversed(ROWS)]),
        "\n".join([HEADER, ROWS[2], ROWS[1], ROWS[0], *ROWS[3:]]),
        "Tickets\n\n"
        + LOG.replace(",", ";").replace("2024-03-13", "13.03.2024").replace("2024-03-14", "14.03.2024"),
        LOG.replace("when", "day,time").replace(" ", ","),
        LOG.replace(":00\n", ":00+01:00\n").replace("14 09:30:00+01:00", "14 10:30:00+02:00"),
        LOG + "B1,,2024-03-15 09:30:00\n",
        LOG + "B1,late,\n",
        LOG + ",stray,2024-03-15 09:30:00\n",
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(file, text):
    assert cases(read(file(text))) == CASES


def test_typed_columns_and_unix_time_read_as_their_text(file):
    frame = pd.read_csv(file(LOG), keep_default_na=False, parse_dates=["when"])
    assert cases(read(frame)) == CASES
    unix = frame.drop(columns="when").assign(timestamp=frame["when"].to_numpy("M8[ms]").astype(np.int64))
    assert cases(read(unix)) == CASES
    assert cases(read(file("case,activity\n1.0,2.0\n1.0,3.0\n"))) == {"1": [("2", 0), ("3", 0)]}


def test_time_none_keeps_the_order_of_the_rows_and_two_columns_can_name_a_case(file):
    backwards = file("\n".join([HEADER, *reversed(ROWS)]))
    assert [event for event, _ in cases(read(backwards, time="none"))["B1"]] == ["007", "open"]
    two = read(file("user,visit,activity\nu,1,a\nu,2,b\nu,1,c\n"), id=["user", "visit"])
    assert cases(two) == {"u/1": [("a", 0), ("c", 0)], "u/2": [("b", 0)]}


def test_what_was_dropped_or_assumed_is_noted(file):
    read(file(LOG + "B1,Open,2024-03-15 09:30:00\nB1,late,\n"), notes := [])
    for words in (
        "no readable time: a blank at line 8",
        "the one before, first at line 5",
        "'open' and 'Open'",
    ):
        assert words in " ".join(notes)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (LOG, {"id": (), "event": None}, "with --id and --event"),
        (LOG, {"id": ()}, "needs both --id and --event"),
        (LOG, {"event": "activty"}, "Did you mean 'activity'"),
        (LOG, {"event": "case"}, "cannot be both --id and --event"),
        (LOG, {"time": "none", "sets": True}, "name that column with --time"),
        (
            LOG.replace("\nA7,NA", "\n,NA").replace("A7,c", ",c"),
            {},
            r"2 rows have no case, such as a blank \(line 4",
        ),
        (LOG.replace("open", ""), {}, r"2 rows have no event, such as a blank \(line 2"),
        (
            LOG + "B1,x,soon\nB1,y,later\n",
            {},
            r"2 rows have no readable time in 'when', such as 'soon' at line 7",
        ),
        (LOG.replace("2024-03-13", "01/02/2024").replace("2024-03-14", "01/02/2024"), {}, "Add --dates"),
    ],
)
def test_a_fault_is_named_with_its_place(file, text, options, message):
    with pytest.raises(bt.InputError, match=message):
        read(file(text), **options)


def test_with_sets_the_rows_of_one_time_are_a_frame(file):
    corpus = read(file(LOG), sets=True)
    frames = [{corpus.events[at] for at in np.flatnonzero(row)} for row in corpus.on.toarray()]
    assert not corpus.is_log and corpus.lengths.tolist() == [2, 2]
    assert frames == [{"open"}, {"NA", "close"}, {"open"}, {"007"}]


@pytest.mark.parametrize("dated", [True, False])
def test_the_cases_that_begin_last_are_held_out_if_the_time_orders_them(dated):
    began = np.random.default_rng(0).permutation(20)
    rows = [(case, "x", 30 * at * dated + step) for case, at in enumerate(began) for step in range(2 + at)]
    task = EventsTask(
        pd.DataFrame(rows, columns=["id", "event", "time"]), EventsSettings(id="id", event="event")
    )
    held = [sorted(part.lengths - 3) for part in (task.split.validation, task.split.test)]
    # The very last case is still open, and so has no row for its end.
    assert (held == [[14, 15, 16], [17, 18, 18]]) == dated
    assert ("at random" in " ".join(task.notes)) != dated


CELLS = st.sampled_from(
    [
        "",
        "a",
        "b",
        "1",
        "1.0",
        "-3",
        "1e400",
        "nan",
        "2024-03-13",
        "13/03/2024 10:00",
        "10:00",
        '"',
        "é",
        "0001-01-01",
    ]
)


@settings(max_examples=60)
@given(
    rows=st.lists(st.lists(CELLS, min_size=2, max_size=4), max_size=6),
    named=st.booleans(),
    sets=st.booleans(),
)
def test_any_table_gives_cases_or_a_refusal(tmp_path_factory, rows, named, sets):
    path = tmp_path_factory.getbasetemp() / "fuzzed.csv"
    path.write_text("\n".join(map(",".join, [["case", "activity", "time"], *rows])), "utf-8")
    try:
        corpus = read(path, time="time" if named else (), sets=sets)
    except bt.InputError:
        return
    assert 0 < corpus.size == corpus.on.shape[0] <= len(rows) and "" not in corpus.events
    assert corpus.times is None or (np.diff(corpus.times)[corpus.position[1:] > 0] >= 0).all()
