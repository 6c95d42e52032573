"""A table becomes regular numeric series, with the recipe for doing so again."""

from dataclasses import replace

import numpy as np

from backthrough.errors import InputError
from backthrough.settings.reading import SeriesOptions
from backthrough.tables.codes import ByColumn, judge_codes, mask_codes, real_codes
from backthrough.tables.files.opening import open_table
from backthrough.tables.lookup import find_columns, match_column
from backthrough.tables.read import convert_cells
from backthrough.tables.series.duplicates import (
    advise_on_repeats,
    drop_copies,
    guess_ids,
    is_time_of_day,
    many_repeats,
    repeats_refusal,
)
from backthrough.tables.series.holidays import holiday_notes
from backthrough.tables.series.inputs import judge_columns, require_numbers
from backthrough.tables.series.placement import Placement, note_grid, place
from backthrough.tables.series.recipe import Recipe, Source
from backthrough.tables.series.regular import SeriesData
from backthrough.tables.series.resampling import grid_for_every, resample
from backthrough.tables.series.rows import empty_rows, series_keys, trim
from backthrough.tables.series.values import build_series
from backthrough.tables.series.wide import lengthen, refuse_wide
from backthrough.tables.table import Data, Table
from backthrough.tables.times.durations import DAY
from backthrough.tables.times.finding import find_time
from backthrough.tables.times.hints import DateHints
from backthrough.tables.times.parts import TimeParts
from backthrough.tables.times.reading import TimeReading, read_timeline
from backthrough.tables.times.spacing import close_times, infer_grid, suggest_every
from backthrough.tables.times.timeline import Timeline
from backthrough.wording import listed, quoted


def prepare_series(data: Data, options: SeriesOptions, *, train_until: float | str = 0.7) -> SeriesData:
    """Read a table and make it regular series, with the recipe for doing so again.

    Columns are judged on the rows before `train_until`, a share of each series or a date, so that
    later values cannot change which inputs a model has.
    """
    return prepare_table(load_for_series(data, options), options, train_until=train_until)


def load_for_series(data: Data, options: SeriesOptions) -> Table:
    """Read the table with its ids as text. Codes such as -9999 stay until the time is known."""
    key = [part for name in options.id for part in (name, *name.split(","))]
    table = open_table(data, options, [*key, *(() if options.wide else options.target)])
    if options.wide:
        lengthen(table, next(iter(options.target), "value"))
    return convert_cells(table, options, key)


def prepare_table(
    table: Table,
    options: SeriesOptions,
    *,
    train_until: float | str = 0.7,
    judged: ByColumn | None = None,
) -> SeriesData:
    """Make series of a table from `load_for_series`. Without a target, this finds --id by itself."""
    names, unread = (
        table.frame.columns,
        replace(table, frame=table.frame.copy(deep=False), notes=[*table.notes]),
    )
    if not all(
        match_column(names, name.split(",")[0]) or match_column(names, name) for name in options.target
    ):
        refuse_wide(table)
    targets = find_columns(names, options.target, "--target")
    key = find_columns(names, options.id, "--id")
    keys, ids = series_keys(table, key)
    parts = find_time(table, options.time, [*targets, *key], keys, options.dates)
    if not (parts or options.time):
        refuse_wide(table)
    wanted, named = _wanted_columns(table, options, targets, key, parts)

    measured = [source.name for source in wanted if source.name not in parts]
    codes = mask_codes(table, measured, judged)
    wanted = [replace(source, codes=codes.get(source.name, ())) for source in wanted]

    notes_so_far = len(table.notes)
    reading = TimeReading(parts, DateHints.parse(options.dates), options.timezone)
    line = read_timeline(table, reading, keys, empty_rows(table, targets))
    totalled = any(source.summed for source in wanted)
    line = drop_copies(table, line, totalled=totalled)
    if many_repeats(line):
        found = guess_ids(table, line, [*targets, *parts, *key])
        clock = bool(found) and is_time_of_day(table, line, found[0])
        if found and not (targets or key or clock):
            del table.notes[notes_so_far:]
            table.notes.append(f"{listed(map(quoted, found))} tells several series apart: pass it as --id.")
            return prepare_table(table, replace(options, id=tuple(found)), train_until=train_until)
        if not (options.every and (not found or totalled or clock)):
            raise repeats_refusal(table, line, key, advise_on_repeats(table, line, found, key, list(parts)))

    line, has_target = trim(table, line, targets, ids, keep_future=bool(options.known))
    absent = options.absent
    own = infer_grid(line, absent)
    own = own and close_times(line, own, absent)
    grid = grid_for_every(line, options.every, own, absent) if options.every else own
    if grid is None:
        raise _irregular_refusal(table, line)
    resampled = bool(options.every)
    placement = (
        resample(table, line, grid, own, absent, has_target)
        if resampled
        else place(table, line, grid, absent, has_target)
    )
    note_grid(table, placement, ids, wanted, resampled)

    training = _training_slots(placement, has_target, train_until)
    taught = placement.line.rows[training[placement.slots]]
    if judged is None:  # Finding the training rows took a first guess at the codes, to which they may add.
        missing = judge_codes(unread, measured, taught)
        if any({*found} - {*codes.get(name, ())} for name, found in missing.items()):
            table.frame, table.notes = unread.frame, unread.notes
            return prepare_table(table, options, train_until=train_until, judged=missing)
    real = real_codes(table, [source.name for source in wanted], taught)
    wanted = [replace(source, real=real.get(source.name, ())) for source in wanted]
    recipe = Recipe(
        grid=grid,
        resampled=resampled,
        time=tuple(parts),
        time_parts=tuple(parts.values()),
        dates=line.dates,
        timezone=options.timezone,
        id=tuple(key) if key[1:] else next(iter(key), None),
        missing=options.missing,
        fill_limit=grid.fill_limit,
        sources=tuple(judge_columns(table, wanted, named, placement, training)),
        history=options.history,
        wide=options.wide,
        absent=absent,
        readings=own if resampled else None,
        choices=replace(table.choices, missing=(), dates=None, encoding=options.encoding),
        holidays=options.holidays and options.holidays.upper(),
        timed=grid.dated and bool((line.on_wall_clock().at % DAY).any()),
    )
    if not (recipe.history or recipe.inputs or recipe.known):
        raise InputError(
            f"--no-history needs other columns that change over time, and {table.name} has none."
        )
    data = build_series(table, recipe, placement, ids)
    data.notes.extend(holiday_notes(data.series, recipe))
    return data


def _wanted_columns(
    table: Table, options: SeriesOptions, targets: list[str], key: list[str], parts: TimeParts
) -> tuple[list[Source], set[str]]:
    """List the columns that might be used, in their final order, and those that the user named."""
    names = table.frame.columns
    known = find_columns(names, options.known, "--known")
    static = find_columns(names, options.static, "--static")
    summed = find_columns(names, options.sum, "--sum")
    asked = None if options.inputs is None else find_columns(names, options.inputs, "--inputs")
    if (
        asked is None and options.wide
    ):  # A column beside the times, such as their total, could give them away.
        asked = []
    for name in targets:
        other = "--known" if name in known else "--id" if name in key else "--time" if name in parts else None
        if other:
            raise InputError(f"Column {quoted(name)} cannot be both --target and {other}.")
        require_numbers(table, name, "The target")
    for name in static:
        if not key:
            raise InputError("--static names attributes that tell several series apart, so it needs --id.")
        if other := "--target" if name in targets else "--known" if name in known else None:
            raise InputError(f"Column {quoted(name)} cannot be both --static and {other}.")
    for name in summed:
        require_numbers(table, name, "A column for --sum")
    if summed and not options.every:
        raise InputError(
            "--sum names the columns that --every totals. Add --every, with the step to total over."
        )
    if options.absent == "zero" and options.every and not set(targets) <= set(summed):
        raise InputError(
            "With --absent zero the target is an amount, which --every must total. Name it with --sum."
        )
    taken = {*targets, *static, *known, *key, *(parts if asked is None else ())}
    inputs = [name for name in (names if asked is None else asked) if name not in taken]
    wanted = [
        *(Source(name, "target", summed=name in summed) for name in targets),
        *(Source(name, "input", summed=name in summed) for name in inputs),
        *(Source(name, "static", fixed=True) for name in static),
        *(Source(name, "known", summed=name in summed) for name in known),
    ]
    return wanted, {*targets, *static, *known, *(asked or ())}


def _training_slots(placement: Placement, has_target: np.ndarray, until: float | str) -> np.ndarray:
    """Mark the slots before a date, or before a share of the target's values, in each series and overall."""
    slots, lengths = np.arange(placement.size), np.diff(placement.bounds)
    firsts = placement.bounds[:-1]
    if isinstance(until, str):
        flags = "--validation-from or --test-from"
        cuts = firsts + [series.row_at(until, flags) for series in placement.outlines()]
        training = slots < np.repeat(cuts, lengths)
    else:
        observed = np.flatnonzero(np.bincount(placement.slots[has_target[placement.line.rows]]))
        edges = np.searchsorted(observed, placement.bounds)
        last = np.minimum(edges[:-1] + (np.diff(edges) * until).astype(np.int64), len(observed) - 1)
        training = slots < np.repeat(observed[last], lengths)
        if placement.grid.dated and len(firsts) > 1:
            at = placement.coordinates()
            training &= at < np.quantile(at[observed], until, method="lower")
    # The task refuses a split with no training part, in its own words.
    return np.asarray(training if training.any() else ~training)


def _irregular_refusal(table: Table, line: Timeline) -> InputError:
    if not len(line.gaps()):
        return InputError(f"{table.name} has only one time in each series, and a series needs many.")
    return InputError(
        f"The times in {table.name} are not evenly spaced. Choose a step to average them over, "
        f"such as --every {suggest_every(line)}."
    )
