"""What the user sees while a comparison runs: bars on a terminal, plain lines anywhere else."""

import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Self

from rich import progress as rich
from rich.console import Console

from backthrough.compare.fitter import Fitter
from backthrough.console import duration, say
from backthrough.runs import FitKey
from backthrough.stats.wording import figure
from backthrough.tasks import Fit
from backthrough.training.history import Epoch

# Without a terminal, a long fit gives a sign of life this often.
QUIET_SECONDS = 20


def introduce(console: Console, title: str, notes: Sequence[str]) -> None:
    say(console, title, "bold")
    for note in notes:
        say(console, note, bullet="  ")
    say(console, "")


def announce_refit(console: Console, fit: Fit) -> None:
    seed = "" if fit.seed is None else f", seed {fit.seed}"
    say(console, f"{fit.name}{seed}: fitted again on all the data")


def waiting(console: Console, text: str) -> AbstractContextManager[object]:
    """A spinner, on a terminal."""
    return console.status(text) if _is_live(console) else nullcontext()


def follow(console: Console, steps: Iterable[tuple[str, float]]) -> None:
    """Run through work that yields its name and the share that is done, and show how far it is."""
    started = last_line = time.monotonic()
    bars = rich.Progress(console=console, transient=True)
    bar = bars.add_task("", total=1, visible=False)
    with bars if _is_live(console) else nullcontext():
        for name, share in steps:
            bars.update(bar, description=name, completed=share, visible=True)
            if not _is_live(console) and (now := time.monotonic()) - last_line > QUIET_SECONDS:
                say(
                    console,
                    f"{name}: {share:.0%}, about {duration((now - started) * (1 - share) / share)} left",
                )
                last_line = now


def _is_live(console: Console) -> bool:
    return (console.is_interactive or console.is_jupyter) and not console.quiet


class Progress:
    """Follows the fits that remain. The time left goes by the cells', as baselines are quick."""

    def __init__(self, console: Console, fitter: Fitter, keys: Sequence[FitKey]) -> None:
        self._console, self._live, self._task = console, _is_live(console), fitter.task
        self._trainings = sum(key.name in fitter.cells for key in keys)
        self._trained = 0
        self._started = self._last_line = time.monotonic()
        self._bars = rich.Progress(
            rich.TextColumn("{task.description}", markup=False),
            rich.BarColumn(),
            rich.TaskProgressColumn(),
            rich.TextColumn("{task.fields[detail]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
        )
        self._all = self._bars.add_task("All fits", total=1, detail="")
        self._one = self._bars.add_task("", total=1, detail="", visible=False)

    def __enter__(self) -> Self:
        if self._live:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bars.stop()

    def say(self, text: str, style: str | None = None) -> None:
        say(self._console, text, style)
        self._last_line = time.monotonic()

    def batch(self, key: FitKey, progress: float) -> None:
        if self._live:
            self._bars.update(self._one, description=self._label(key), completed=progress, visible=True)
            self._show_all(progress)

    def epoch(self, key: FitKey, epoch: Epoch) -> None:
        epochs, loss = self._task.settings.epochs, self._task.loss_name
        detail = f"epoch {epoch.epoch} of {epochs}, validation {loss} {figure(epoch.validation_loss)}"
        self._bars.update(self._one, detail=detail)
        if not self._live and time.monotonic() - self._last_line > QUIET_SECONDS:
            self.say(f"{self._label(key)}: {detail}; {self._time_left(epoch.epoch / epochs)}")

    def finished(self, fit: Fit) -> None:
        self._trained += fit.kind == "cell"
        if fit.kind == "baseline" and not self._trained:
            self._started = time.monotonic()
        self._bars.update(self._one, detail="", visible=False)
        self._show_all(0)
        line = f"{self._label(FitKey.of(fit))}: {self._outcome(fit)}"
        if fit.kind == "cell" and not self._live:
            left = f", {self._time_left(0)}" if self._trained < self._trainings else ""
            line += f" ({self._trained} of {self._trainings}{left})"
        self.say(line, "yellow" if fit.outcome is None else None)

    def _outcome(self, fit: Fit) -> str:
        metric, history = self._task.metrics[0], fit.history
        if fit.outcome is None:
            return f"diverged: {history.diverged or 'fewer than two of its cells are left'}"
        score = (
            f"validation {metric.label} {figure(fit.outcome.validation[metric.key])} {metric.unit}".strip()
        )
        if fit.kind != "cell":
            return score
        return f"{score} at epoch {history.best_epoch} of {len(history.epochs)}, {duration(fit.seconds)}"

    def _show_all(self, current: float) -> None:
        done = (self._trained + current) / max(self._trainings, 1)
        self._bars.update(self._all, completed=done, detail=self._time_left(current))

    def _time_left(self, current: float) -> str:
        done = self._trained + current
        if not done:
            return ""
        return f"about {duration((time.monotonic() - self._started) * (self._trainings - done) / done)} left"

    def _label(self, key: FitKey) -> str:
        parts = [key.name]
        if key.fold >= self._task.folds:
            parts.append("final model")
        elif self._task.folds > 1:
            parts.append(f"fold {key.fold + 1}")
        if key.seed is not None:
            parts.append(f"seed {key.seed}")
        return ", ".join(parts)
