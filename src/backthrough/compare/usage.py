"""What the handed-over model uses, and how far back the best cell looks beside it."""

from typing import Any, NamedTuple

from backthrough import uses
from backthrough.compare.fitter import Fitter
from backthrough.errors import InputError
from backthrough.tasks import Results
from backthrough.training.repeatable import isolated


class Usage(NamedTuple):
    use: uses.Use
    cells: dict[str, uses.History]
    """The best cell is here, unless it is the model of `use`."""

    def history_of(self, cell: str | None) -> uses.History:
        return self.cells.get(cell or "", self.use.history)


def examine(fitter: Fitter, results: Results[Any]) -> tuple[Usage | None, list[str]]:
    """Give what the chosen model uses, and the sentences that tell of it."""
    try:
        usage = _measured(fitter, results)
        return usage, uses.findings(usage.use) if usage else []
    except Exception as error:  # Every fit is done, and a run must not go without its verdict for this.
        return None, [f"What {results.best} uses could not be measured: {type(error).__name__}: {error}"]


def _measured(fitter: Fitter, results: Results[Any]) -> Usage | None:
    """Measure the judged models on the last fold's validation cases, which a refitted one was trained on.

    The best cell stands in for a model that cannot be measured.
    """
    if results.learned is False or results.best in fitter.task.trivial:
        return None
    fold, samples = fitter.fold(fitter.last_fold), {}
    with isolated(1):
        for name in dict.fromkeys(filter(None, [results.best, results.best_cell])):
            try:
                model = results.load(name)
            except InputError:  # Its last fit diverged.
                continue
            if sample := fold.sample(model):
                samples[name] = sample
        if not samples:
            return None
        first, *cells = samples
        use = uses.measure(first, samples[first])
        if not (use.inputs or use.history.rises):
            return None
        return Usage(use, {name: uses.measure_history(samples[name]) for name in cells})
