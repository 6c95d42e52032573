"""A new file is prepared exactly as the training file was."""

from dataclasses import replace

from backthrough.errors import InputError
from backthrough.settings.reading import ReadOptions
from backthrough.tables.codes import mask_codes
from backthrough.tables.files.opening import open_table
from backthrough.tables.lookup import find_columns, match_column
from backthrough.tables.read import convert_cells, follow_choices
from backthrough.tables.series.duplicates import drop_copies, many_repeats, repeats_refusal
from backthrough.tables.series.inputs import require_numbers
from backthrough.tables.series.placement import note_grid, place
from backthrough.tables.series.recipe import Recipe
from backthrough.tables.series.regular import SeriesData
from backthrough.tables.series.resampling import resample
from backthrough.tables.series.rows import empty_rows, series_keys, trim
from backthrough.tables.series.values import build_series
from backthrough.tables.series.wide import lengthen
from backthrough.tables.table import Data, Table
from backthrough.tables.times.finding import find_time
from backthrough.tables.times.grid import Grid
from backthrough.tables.times.hints import DateHints
from backthrough.tables.times.reading import TimeReading, read_timeline
from backthrough.tables.times.spacing import infer_grid
from backthrough.tables.times.timeline import Timeline
from backthrough.wording import listed, quoted


def prepare_like(
    data: Data, recipe: Recipe, options: ReadOptions | None = None, *, needs_target: bool = False
) -> SeriesData:
    """Prepare a new file as the recipe's was, matching columns by name. It may be short.

    Rows after the last target value are kept if the recipe has known inputs, which they then supply. A
    simulation keeps every row, and does without the target unless the caller `needs_target`.
    """
    options = options or ReadOptions()
    options = replace(options, missing=(*recipe.missing, *options.missing))
    worded = [source.name for source in recipe.sources if source.levels is not None]
    text = [*worded, *recipe.id_columns]
    targets = recipe.targets if recipe.history or needs_target else ()
    expected = targets or [source.name for source in recipe.sources if source.role != "target"][:1]

    def load(options: ReadOptions) -> Table:
        table = open_table(data, options, text if recipe.wide else [*text, *expected])
        if recipe.wide and not match_column(table.frame.columns, recipe.targets[0]):
            lengthen(table, recipe.targets[0])
        convert_cells(table, options, text)
        for name in recipe.targets:
            if name not in targets and not match_column(table.frame.columns, name):
                table.frame[name] = float("nan")
        _adopt_names(table, recipe)
        for source in recipe.sources:
            if source.levels is None:
                require_numbers(table, source.name, "As in training, the column")
        return table

    table = follow_choices(options, recipe.choices, load)
    keys, ids = series_keys(table, recipe.id_columns)
    parts, trained = dict(zip(recipe.time, recipe.time_parts, strict=True)), DateHints.parse(recipe.dates)
    if not set(parts) <= set(table.frame.columns):
        spare = [*(source.name for source in recipe.sources), *text]
        parts, trained = find_time(table, (), spare, keys, recipe.dates), replace(trained, fiscal=None)
        if not parts or ("number" in parts.values()) != ("number" in recipe.time_parts):
            find_columns(table.frame.columns, recipe.time, "the time in training")
    hints = DateHints.parse(options.dates).after(trained)
    reading = TimeReading(parts, hints, recipe.timezone, recipe.grid.decimals)
    known_codes = {source.name: source.codes for source in recipe.sources}
    real = {source.name: source.real for source in recipe.sources}
    mask_codes(table, [name for name in known_codes if name not in parts], known_codes, real)
    line = read_timeline(table, reading, keys, empty_rows(table, targets))
    line = drop_copies(table, line, totalled=any(source.summed for source in recipe.sources))
    if many_repeats(line) and not recipe.resampled:
        raise repeats_refusal(table, line, recipe.id_columns)

    line, has_target = trim(table, line, targets, ids, keep_future=bool(recipe.supplied))
    own = infer_grid(line, recipe.absent)
    if own and recipe.readings and recipe.readings.seconds == own.seconds and len(recipe.readings.week):
        own = recipe.readings  # A short file cannot show which times are closed.
    _check_same_step(table, line, own, recipe)
    if recipe.resampled:
        placement = resample(table, line, recipe.grid, own, recipe.absent, has_target)
    else:
        placement = place(table, line, recipe.grid, recipe.absent, has_target)
    note_grid(table, placement, ids, recipe.sources, recipe.resampled)
    return build_series(table, recipe, placement, ids)


def _adopt_names(table: Table, recipe: Recipe) -> None:
    """Spell the new file's columns as the training file did."""
    names = table.frame.columns
    needed = [*(source.name for source in recipe.sources), *recipe.id_columns]
    if len(absent := [name for name in needed if not match_column(names, name)]) > 1:
        raise InputError(
            f"{table.name} lacks columns that the run was trained on: {listed(map(quoted, absent))}. "
            f"It has {listed(map(quoted, names), 12)}."
        )
    present = [*needed, *(name for name in recipe.time if match_column(names, name))]
    spelling = {table.column(name, "used in training"): name for name in present}
    table.frame = table.frame.rename(columns=spelling)
    table.strays = {spelling.get(name, name): cells for name, cells in table.strays.items()}


def _check_same_step(table: Table, line: Timeline, own: Grid | None, recipe: Recipe) -> None:
    if own is None or len(line.gaps()) < 4:
        return
    ratio = (own.seconds or own.step) / (recipe.grid.seconds or recipe.grid.step)
    if (ratio > 1.5 and recipe.absent != "zero") or (ratio < 0.7 and not recipe.resampled):
        raise InputError(
            f"The rows of {table.name} come {own}, but the run was trained on rows {recipe.grid}."
        )
