"""However a log holds its time, each ticket is read as open, triage, assign, fix, close."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import backthrough as bt
from backthrough.settings.events import EventsSettings
from backthrough.settings.sequences import SequencesSettings
from backthrough.tables import ReadOptions, SeriesOptions, prepare_series
from backthrough.tables.files import xes
from backthrough.tasks.events.corpus import Learned
from backthrough.tasks.events.reading import read_new, read_training
from backthrough.tasks.sequences import reading as sequences
from backthrough.tasks.sequences.tabular import Known

CASES = Path(__file__).with_name("cases")
STEPS = ["open", "triage", "assign", "fix", "close"]
TICKETS = {"id": "ticket", "event": "activity"}
VISITS = {"id": "visit", "event": "item"}
RNG = np.random.default_rng(0)
LOG = pd.DataFrame({"ticket": np.repeat(range(40), 5), "activity": STEPS * 40})
WHEN = pd.Series(pd.Timestamp("2024-02-13") + pd.to_timedelta(RNG.integers(60, 30_000, 200).cumsum(), "s"))
LATER = WHEN.max() + pd.to_timedelta(RNG.integers(0, 10**6, 200), "s").to_series(index=WHEN.index)
UNIX = WHEN.astype("M8[s]").astype(np.int64)
XES = (CASES / "tickets.xes").read_text()


def read(data, notes=None, **options):
    return read_training(data, EventsSettings(**options), [] if notes is None else notes)


def cases(corpus):
    return [part.tolist() for part in np.split(np.array(corpus.events)[corpus.on.indices], corpus.starts[1:])]


def refused(message, data, **options):
    with pytest.raises(bt.InputError, match=message):
        read(data, **options)


@pytest.mark.parametrize(
    "name",
    ["several_times", "date_and_clock", "unix_time", "autumn_hour", "duplicated_rows", "yyyymmdd_hhmmss"],
)
def test_the_stored_logs_are_in_order_also_when_read_again(name):
    corpus = read(path := CASES / f"{name}.csv", **TICKETS)
    again = read_new(path, ReadOptions(), Learned([], True, corpus.columns), [])
    assert cases(corpus) == cases(again) == [STEPS] * 40 and again.times.tolist() == corpus.times.tolist()
    assert cases(read(path, **TICKETS, time=[*corpus.columns.time])) == [STEPS] * 40


def written(form, times=WHEN):
    return times.dt.strftime(form)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    "columns",
    [
        {"createdAt": UNIX * 1000},
        {"occurred_at": UNIX / 86_400 + 25_569},
        {"event_ts": UNIX + 0.5},
        {"modified": LATER, "occurred": UNIX, "born": pd.Timestamp("1990-05-17")},
        {"start": WHEN, "end": WHEN + pd.Timedelta("30s"), "month": written("%Y-%m")},
        {"Duration": "00:05:00", "Datum": written("%d.%m.%Y"), "Uhrzeit": written("%H:%M:%S")},
        {
            "Due Time": written("%H:%M", LATER),
            "Log Date": written("%Y-%m-%d"),
            "Log Time": written("%I:%M:%S %p"),
        },
        {"event_date": written("%Y%m%d"), "event_time": written("%H%M%S")},
        {
            "year": 2024,
            "month": WHEN.dt.month,
            "day": WHEN.dt.day,
            "time": written("%X"),
        },
        {"date": written("%Y-%m-%d"), "time": UNIX % 86_400},
    ],
    ids=lambda columns: ", ".join(columns),
)
def test_other_shapes_of_the_time(columns, shuffled):
    frame = LOG.assign(**columns)
    frame = frame.sample(frac=1, random_state=0) if shuffled else frame
    if shuffled and "modified" in columns:
        refused("--time 'occurred' or --time 'modified'", frame, **TICKETS)
    else:
        corpus = read(frame, **TICKETS)
        assert cases(corpus) == [STEPS] * 40 and np.diff(corpus.times).tolist() == np.diff(UNIX).tolist()


def test_the_rows_order_settles_a_doubtful_time_or_the_user_does():
    assert cases(read(LOG.assign(a=LATER, b=WHEN), **TICKETS)) == [STEPS] * 40
    assert read(LOG.assign(x=UNIX), **TICKETS).times.tolist() == UNIX.tolist()
    assert read(LOG.assign(user_id=UNIX[::-1].to_numpy()), **TICKETS).times is None
    refused("--time 'x'", LOG.assign(x=UNIX).sample(frac=1, random_state=0), **TICKETS)
    refused("--time 'updated_at'; or --time none", LOG.assign(updated_at=LATER), **TICKETS)
    refused("--time 'Due Date'; or --time none", LOG.assign(**{"Due Date": LATER}), **TICKETS)
    exported = LOG.assign(updated_at=LATER, occurred_at=WHEN).sort_values("updated_at")
    refused("--time 'occurred_at' or --time 'updated_at'", exported, **TICKETS)


@pytest.mark.parametrize(
    ("columns", "time"),
    [
        ({"zeitpunkt": written("%Y%m%d%H%M%S")}, ["zeitpunkt"]),
        ({"ERDAT": written("%Y%m%d"), "ERZET": written("%H%M%S")}, ["ERDAT", "ERZET"]),
        ({"opened": "2024-02-13", "k": UNIX}, ["k"]),
        ({"seq": [1, 2, 3, 4, 5] * 40}, ["seq"]),
        ({"n": range(200)}, ["n"]),
    ],
)
def test_a_log_in_the_alphabets_order_is_never_taken_as_it_stands(columns, time):
    frame = LOG.assign(**columns).sort_values(["ticket", "activity"])
    refused("--time", frame, **TICKETS)
    assert cases(read(frame, **TICKETS, time=time)) == [STEPS] * 40


def test_a_count_under_a_name_like_a_times_is_no_time():
    counts = pd.DataFrame({"jobs_created": RNG.integers(20_000, 60_000, 24), "y": RNG.normal(size=24)})
    assert prepare_series(counts, SeriesOptions(target="y")).recipe.time == ()
    months = counts.assign(year=np.repeat([2022, 2023], 12), month=[*range(1, 13)] * 2, value_created=UNIX)
    assert prepare_series(months, SeriesOptions(target="y")).recipe.time == ("year", "month")


def test_a_clock_without_am_and_pm():
    refused("may lack AM and PM", LOG.assign(time=written("%Y-%m-%d %I:%M")), **TICKETS)


def test_series_and_sequences_find_their_time_in_the_same_way():
    hours = pd.date_range("2024-02-13", periods=200, freq="h")
    unix, y = hours.astype("M8[s]").astype(np.int64), RNG.normal(size=200)
    for columns in (
        {"k": unix},
        {"a": LATER, "b": hours},
        {"date": hours.strftime("%Y%m%d"), "time": hours.strftime("%H%M%S")},
    ):
        frame = pd.DataFrame({**columns, "y": y, "trial": np.arange(200) // 50})
        (series,) = prepare_series(frame, SeriesOptions(target="y")).series
        assert series.times.tolist() == hours.tolist()
        recordings = sequences.read(frame, SequencesSettings(id="trial"), Known())
        assert np.nanmin(recordings.gaps) == np.nanmax(recordings.gaps) == 3600


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("zone", "start"), [("America/Chicago", "2023-11-05 05:00"), ("Europe/London", "2023-10-28 23:00")]
)
def test_the_hour_that_comes_twice(zone, start, named, newest_first):
    minutes = np.arange(40)[:, None] * 3 + np.arange(5) * 17
    times = pd.Timestamp(start, tz="UTC") + pd.to_timedelta(minutes.ravel(), "min")
    frame = LOG.assign(time=times.tz_convert(zone).tz_localize(None)).iloc[np.argsort(times)]
    corpus = read(frame[::-1] if newest_first else frame, **TICKETS, timezone=zone if named else None)
    assert cases(corpus) == [STEPS] * 40 and {*np.diff(corpus.times.reshape(40, 5)).ravel()} == {17 * 60}


def test_ties_in_the_order_of_a_sort_are_refused():
    path = CASES / "ties_sorted_by_item.csv"
    refused("would learn the sort.*--sets.*--keep-rows", path, **VISITS)
    rows = pd.read_csv(path)
    assert not read(path, **VISITS, sets=True).is_log
    for data, options in ((path, {"keep_rows": True}), (rows.sample(frac=1, random_state=0), {})):
        assert read(data, **VISITS, **options).size == len(rows)
    by_name = LOG.assign(date=written("%Y-%m-%d")).sort_values(
        ["ticket", "date", "activity"], ascending=False
    )
    refused("would learn the sort", by_name, **TICKETS)
    numbered = LOG.assign(date=written("%Y-%m-%d"), activity=[1, 2, 3, 4, 5] * 40)
    assert cases(read(numbered, **TICKETS)) == [list("12345")] * 40


def test_a_finer_clock_beside_the_date_is_asked_about():
    refused("--time 'eventdate' --time 'timeframe'", path := CASES / "coarse_clock.csv", **VISITS)
    rows = pd.read_csv(path, sep=";").sort_values(["visit", "timeframe"])
    assert np.concatenate(cases(read(path, **VISITS, time=["eventdate", "timeframe"]))).tolist() == [
        *map(str, rows["item"])
    ]


@pytest.mark.parametrize(
    "columns", [{"hours": RNG.integers(0, 9, 200)}, {"Handling Time": written("00:%M:%S", LATER)}]
)
def test_how_long_an_event_took_does_not_order_the_day(columns):
    frame = LOG.assign(date=written("%Y-%m-%d"), **columns)
    refused("may order the events of one day.*--time 'date' alone", frame, **TICKETS)
    assert cases(read(frame, **TICKETS, time="date")) == [STEPS] * 40


def test_a_rare_spelling_is_the_usual_event():
    frame = LOG.assign(activity=["OPEN", "triage.", "ａｓｓｉｇｎ", *LOG["activity"][3:]])
    assert (
        cases(read(frame, **TICKETS)) == [STEPS] * 40
        and len(read(frame, **TICKETS, keep_rows=True).events) == 8
    )


@pytest.mark.parametrize("minutes", [[60], [7, 31, 19]])
def test_a_sequence_runs_through_the_hour_that_comes_twice(minutes):
    gaps = np.resize(minutes, 30)
    times = pd.Timestamp("2023-10-28 20:00Z") + pd.to_timedelta(gaps.cumsum(), "min")
    frame = pd.DataFrame({"trial": 1, "time": times.tz_convert("Europe/Paris").tz_localize(None), "x": gaps})
    assert sequences.read(frame, SequencesSettings(id="trial"), Known()).gaps[1:].tolist() == [*gaps[1:] * 60]


def test_copies_are_dropped_only_where_they_cannot_be_events():
    read(path := CASES / "duplicated_rows.csv", notes := [], **TICKETS)
    assert (
        "Dropped 80 duplicate rows" in " ".join(notes) and read(path, **TICKETS, keep_rows=True).size == 280
    )
    for columns, size in (
        ({"time": WHEN}, 200),
        ({"n": range(200)}, 200),
        ({"date": written("%Y-%m-%d")}, 230),
        ({}, 230),
    ):
        frame = LOG.assign(**columns)
        assert read(pd.concat([frame, frame[:30]]), **TICKETS).size == size


def test_an_activity_with_a_start_and_an_end_is_one_event():
    rows = pd.read_csv(path := CASES / "lifecycle.csv").query("`lifecycle:transition` == 'complete'")
    corpus = read(path, id="case:concept:name", event="concept:name")
    assert corpus.size == 300 and np.concatenate(cases(corpus)).tolist() == rows["concept:name"].tolist()
    pairs = pd.concat(
        [
            LOG.assign(time=WHEN - pd.Timedelta("9s"), type="Started"),
            LOG.assign(time=WHEN, type="Completed")[:-1],
        ]
    )
    pairs.iloc[[0, -1], -1] = "started.", "checked"
    assert read(pairs, **TICKETS).size == 201  # A row of an unknown kind stays, and so does its start.
    assert cases(read(pairs.replace("checked", "complete"), **TICKETS)) == [STEPS] * 40
    assert read(LOG.assign(status=["completed"] * 199 + ["started"]), **TICKETS).size == 200


def test_double_colons():
    options = {"id": "column 1", "event": "column 2", "time": "column 4"}
    for delimiter in (None, "::"):
        corpus = read(CASES / "double_colons.dat", **options, delimiter=delimiter)
        assert (corpus.size, len(corpus.lengths), cases(corpus)[0]) == (
            240,
            40,
            ["27", "23", "19", "10", "18", "7"],
        )


@pytest.mark.parametrize(
    "content",
    [
        XES.encode(),
        gzip.compress(XES.encode()),
        XES.replace("UTF-8", "UTF-16").encode("utf-16"),
        XES.replace('"T02"', '"T01"').replace('<string key="concept:name" value="T03"/>', "").encode(),
        XES.replace(
            '1.0">',
            '1.0" xmlns="urn:xes"><global scope="event"><string key="concept:name" value="x"/></global>',
        )
        .replace(
            'value="open"/>',
            'value="open"><string key="concept:name" value="x"/></string><date key="due" value="2030-01-01"/>',
        )
        .encode(),
    ],
    ids=["plain", "gzip", "utf-16", "names", "nested"],
)
def test_xes(tmp_path, monkeypatch, content):
    monkeypatch.setattr(xes, "_BATCH", 7)
    (path := tmp_path / "log").write_bytes(content)
    corpus = read(path)
    assert cases(corpus) == [STEPS] * 30 and corpus.times[0] == pd.Timestamp("2024-02-01 08:50Z").timestamp()
    assert read_new(path, ReadOptions(), Learned([], True, corpus.columns), []).size == 150


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (XES[:-300], "log.xes is cut off"),
        (
            XES.replace("<log", '<!DOCTYPE log [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;">]><log').replace(
                "open", "&b;"
            ),
            "DOCTYPE",
        ),
        (XES.replace("<log", '<!DOCTYPE log SYSTEM "other.dtd"><log'), "DOCTYPE"),
        (XES.replace("open", "&a;"), "undefined entity"),
        ("<log>" + "<a>" * 200, "limit of 100 levels"),
        ("<log><event/></log>", "outside any trace"),
        ("<log></log>", "no trace with an event"),
        ('<log a="' + "a" * 2000, "tag that is longer"),
    ],
    ids=lambda value: value[:30],
)
def test_faulty_xes_is_refused(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(xes, "MOST_TAG_BYTES", 1000)
    (path := tmp_path / "log.xes").write_text(content)
    refused(message, path)


def read_again(data, corpus):
    return read_new(data, ReadOptions(), Learned(STEPS, True, corpus.columns), [])


@pytest.mark.parametrize(
    "columns",
    [
        {"date": pd.date_range("2024-01-01", periods=200)},
        {"title": [f"song {at}" for at in range(200)]},
        {"cents": RNG.permutation(10_000)[:200]},
    ],
    ids=["date", "title", "price"],
)
def test_a_repeated_event_is_no_copy_because_its_day_or_its_details_are_rare(columns):
    frame = LOG.assign(**columns)
    assert read(pd.concat([frame, frame[:3]]), **TICKETS).size == 203


def test_rows_that_differ_in_a_list_are_no_copies():
    frame = LOG.assign(time=WHEN, tags=[["a"]] * 200)
    assert read(pd.concat([frame, frame[:2].assign(tags=[["a"], ["b"]])]), **TICKETS).size == 201


@pytest.mark.parametrize(
    ("stages", "kept"),
    [
        ("schedule start suspend resume", [1]),
        ("schedule assign", [0]),
        ("start complete start", [1, 2]),
        ("start start complete complete schedule", [2, 3]),
        ("complete start", [0]),
    ],
)
def test_an_activity_that_never_ends_is_one_event(stages, kept):
    stages = stages.split()
    log = LOG[: len(stages)].assign(activity="fix", lifecycle=stages, time=WHEN[: len(stages)])
    done = LOG[5:].assign(lifecycle="complete", time=WHEN[5:])
    corpus = read(pd.concat([log, done]), **TICKETS)
    assert corpus.times[: corpus.lengths[0]].tolist() == UNIX[kept].tolist()
    assert read_again(log, corpus).times.tolist() == UNIX[kept].tolist()


def test_a_short_new_log_is_read_by_what_the_training_log_showed():
    begun = LOG.assign(time=WHEN - pd.Timedelta("9s"), status="started")
    corpus = read(pd.concat([begun, LOG.assign(time=WHEN, status="completed")]), **TICKETS)
    new = pd.concat([begun[:3], begun[:1].assign(time=WHEN[0], status="completed")])
    assert cases(read_again(new.replace("triage", "TRIAGE"), corpus)) == [STEPS[:3]]
    # The clock of the training log did not tell its rows apart, though that of one case does.
    coarse = read(LOG.assign(time=np.tile(WHEN[:5], 40)), **TICKETS)
    assert read_again(LOG.assign(time=WHEN).iloc[[0, 1, 1, 2]], coarse).size == 4


def test_an_id_in_full_width_digits_is_the_same_case():
    frame = LOG.astype(str)
    frame.loc[52, "ticket"] = "\uff11\uff10"
    assert cases(read(frame, **TICKETS)) == [STEPS] * 40


def test_a_new_case_of_one_day_runs_the_way_that_the_training_log_did():
    log = LOG.assign(date=pd.Timestamp("2024-02-13") + pd.to_timedelta(np.arange(200) // 3, "D"))
    corpus = read(log[::-1], **TICKETS)
    assert cases(corpus) == [STEPS] * 40
    assert cases(read_again(log[:3][::-1], corpus)) == [STEPS[:3]]
    assert cases(read_again(log[:3], read(log, **TICKETS))) == [STEPS[:3]]
