"""The commands. Each is a thin layer over the Python interface."""

import io
import sys
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from backthrough.cli.flags import RUNNING, with_flags
from backthrough.console import plain_console, say
from backthrough.errors import InputError
from backthrough.files import cache_folder, write_outputs
from backthrough.lifetime import import_for_good
from backthrough.settings import (
    Execution,
    PredictOptions,
    StreamSettings,
    UpdateOptions,
    flag,
    settings_class,
)
from backthrough.settings.events import SampleOptions
from backthrough.settings.options import declarations
from backthrough.settings.reading import ReadOptions
from backthrough.settings.series import SeriesSettings

RunPath = Annotated[Path, Parameter(help="The run folder.")]
OwnCells = Annotated[
    tuple[str, ...],
    Parameter(
        help="Cells of your own that the model needs, as file.py:Class.",
        metavar="CELL...",
        show_default=False,
    ),
]

DEMO = {"target": "ac_power", "lookback": "72h", "lead": "1h"}
DEMO_FLAGS = {"lookback", "lead", *declarations(StreamSettings)} - {*declarations(ReadOptions)}
DEMO_CREDIT = "Data: NREL, PVDAQ system 50 and NSRDB, by way of pvanalytics."


def comparison(task: str) -> Callable[..., None]:
    """The command `compare TASK`."""

    def command(
        file: Annotated[Path, Parameter(help="The data.")],
        /,
        *,
        config: Annotated[
            Path | None,
            Parameter(help="A TOML file of these options. Flags beat it.", metavar="FILE", group=RUNNING),
        ] = None,
        **options: Any,
    ) -> None:
        _compare(task, file, {"config": config, **options})

    settings = settings_class(task)
    paragraphs = (settings.__doc__ or "").split("\n\n")
    command.__doc__ = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    return with_flags(Execution)(with_flags(settings)(command))


@with_flags(Execution)
@with_flags(SeriesSettings, only=DEMO_FLAGS, defaults=DEMO)
def demo(
    job: Annotated[
        Literal["solar", "memory"],
        Parameter(
            help="Forecast a solar array's power; or watch a gradient vanish, and the advice mend that."
        ),
    ] = "solar",
    /,
    **options: Any,
) -> None:
    """Compare cells on data that comes with the package."""
    if job == "memory":
        if series_only := options.keys() & DEMO:
            raise InputError(f"{flag(min(series_only))} is for the solar demo.")
        import_for_good("backthrough.compare")
        from backthrough.cli.memory_demo import run_twice

        return run_twice(options)
    say(plain_console(quiet=options.get("quiet", False)), DEMO_CREDIT)
    with resources.as_file(resources.files("backthrough.demo") / "solar.csv.gz") as file:
        _compare("series", file, {**DEMO, "out": Path("runs", "demo"), **options})


def _compare(task: str, file: Path, options: dict[str, Any]) -> None:
    import_for_good("backthrough.compare")
    from backthrough.cli.results import show
    from backthrough.compare import compare

    show(compare(task, file, options, stderr=False), file)


@with_flags(PredictOptions)
def predict(
    run: RunPath,
    file: Annotated[Path, Parameter(help="The new data, with the columns that the run was given.")],
    /,
    *,
    out: Annotated[
        Path | None, Parameter(help="The CSV file to write; by default standard output.", metavar="FILE")
    ] = None,
    cells: OwnCells = (),
    **options: Any,
) -> None:
    """Predict with a run's model: the forecast after a file's last row, its cases' labels, or their next events."""
    from backthrough.runs import RunFolder, load
    from backthrough.tables.write import csv_bytes

    if out is not None and out.suffix.lower() not in ("", ".csv", ".txt"):
        raise InputError(f"Predictions are written as CSV, so --out cannot end in {out.suffix}.")
    loaded = load(run, cells=_split(cells))
    predictions = loaded.predict(file, **options)
    console = plain_console(stderr=True)
    for note in predictions.attrs.get("notes", ()):
        say(console, str(note))
    totals = loaded.totals(predictions)
    if out is None or out == Path("-"):
        _print_csv(predictions)
        if totals is not None:
            say(console, "Give --out to get each group's totals too.")
        return
    tables = {out: predictions} | ({} if totals is None else {out.with_stem(f"{out.stem}-totals"): totals})
    for path in tables:
        if path.is_file() and path.samefile(file):
            raise InputError(f"Writing {path} would replace the data. Give another --out.")
    RunFolder(run).check_no_links(*tables)
    write_outputs({path: csv_bytes(table) for path, table in tables.items()})
    for path, table in tables.items():
        say(console, f"Wrote {len(table):,} row{'s' * (len(table) != 1)} to {path}")


@with_flags(SampleOptions)
def sample(
    run: RunPath,
    file: Annotated[Path | None, Parameter(help="Pieces or cases to continue; by default a new one.")] = None,
    /,
    *,
    cells: OwnCells = (),
    **options: Any,
) -> None:
    """Let an events run's model start or continue a piece or a case.

    Without --out, music goes to RUN/export as MIDI, and anything else to standard output as CSV.
    """
    from backthrough.runs import RunFolder, load

    chosen, loaded = SampleOptions.from_dict(options), load(run, cells=_split(cells))
    samples, console = loaded._sample(file, chosen), plain_console(stderr=True)
    for note in samples.table.attrs["notes"]:
        say(console, str(note))
    if chosen.out is None and samples.as_midi is None:
        _print_csv(samples.table)
        return
    out = Path(chosen.out or RunFolder(run).exports / f"sample-seed{chosen.seed}.mid").expanduser()
    first, *others = loaded._write_samples(samples, out, file)
    say(
        console,
        f"Wrote {len(others) + 1:,} files, from {first} to {others[-1]}" if others else f"Wrote {first}",
    )


@with_flags(UpdateOptions)
def update(
    run: RunPath,
    file: Annotated[
        Path, Parameter(help="The whole series up to now, with the columns that the run was given.")
    ],
    /,
    *,
    cells: OwnCells = (),
    **options: Any,
) -> None:
    """Refit and recalibrate a series run's chosen models on newer data, into a new folder."""
    from backthrough.compare.progress import waiting
    from backthrough.runs import load

    console = plain_console()
    with waiting(console, "Fitting the chosen models on the newer data"):
        updated = load(run, cells=_split(cells)).update(file, **options)
    for line in (*updated.results["update_notes"], updated.results["handover"].replace("`", "")):
        say(console, line)
    say(console, f"Run: {updated.path}")


def report(run: RunPath, /) -> None:
    """Print a run's results and draw its report again."""
    from backthrough.cli.results import show
    from backthrough.report import redraw
    from backthrough.runs import RunFolder, load
    from backthrough.runs.files import distrusting

    loaded = load(run)
    with RunFolder(run).writing(), distrusting(loaded.path):
        redraw(loaded.path)
    show(loaded, titled=True)


def export(
    run: RunPath,
    /,
    *,
    out: Annotated[
        Path | None, Parameter(help="The file to write; by default in RUN/export.", metavar="FILE")
    ] = None,
    model: Annotated[
        str | None, Parameter(help="Which model; by default the one that the verdict names.", metavar="NAME")
    ] = None,
    seed: Annotated[
        int | None, Parameter(help="Which seed; by default the best on validation data.", metavar="N")
    ] = None,
    refit: Annotated[
        bool,
        Parameter(help="Use the model as it was refitted on all the data, if it was.", negative="--no-refit"),
    ] = True,
    stream: Annotated[
        bool, Parameter(help="Write ONNX that takes a frame at a time, as a file in C does.", negative="")
    ] = False,
    cells: OwnCells = (),
) -> None:
    """Write a run's model as ONNX or, if --out ends in .c, as C."""
    from backthrough.runs import load

    path, lines = load(run, cells=_split(cells))._export(out, model, seed, refit, stream)
    for line in (*lines, f"Model: {path}"):
        say(plain_console(), line)


def clear_cache() -> None:
    """Delete the texts that --encoder has cached. A later comparison encodes them again."""
    folder, freed = cache_folder("encoders"), 0
    for path in folder.glob("*.sqlite*"):
        freed += path.stat().st_size
        path.unlink()
    say(plain_console(), f"Deleted {freed / 1e6:,.1f} MB of encoded texts from {folder}")


def _print_csv(table: Any) -> None:
    from backthrough.tables.write import write_csv

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    write_csv(table, sys.stdout)


def _split(cells: tuple[str, ...]) -> list[str]:
    return [spec.strip() for typed in cells for spec in typed.split(",")]
