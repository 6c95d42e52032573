"""A finished search names its winners, and says in words what it did."""

import shlex
from dataclasses import dataclass
from typing import Any

from backthrough.compare.search import halving
from backthrough.compare.search.halving import DEFAULTS, Round
from backthrough.compare.search.space import LABELS, Space
from backthrough.runs.search import TrialRecord, Values
from backthrough.settings import cell_name, flag
from backthrough.stats import Metric
from backthrough.stats.paired import SEARCH_NOISE
from backthrough.stats.wording import listed
from backthrough.tasks import AnyTask
from backthrough.wording import counted


@dataclass(frozen=True)
class Search:
    task: AnyTask
    space: Space
    rounds: list[Round]
    trials: dict[tuple[str, int], list[TrialRecord]]
    """These are by cell and fold."""

    @property
    def metric(self) -> Metric:
        return self.task.metrics[0]

    @property
    def cells(self) -> list[str]:
        return list(self.space.candidates)

    @property
    def folds(self) -> list[int]:
        return sorted({fold for _, fold in self.trials})

    def winner(self, cell: str, fold: int) -> TrialRecord:
        return halving.winner(self.rounds, self.trials[cell, fold], self.metric)

    def winners(self) -> dict[tuple[str, int], Values]:
        """Give each cell's settings on each fold. They come from the space, and never from a stored file."""
        return {place: self.space.candidates[place[0]][self.winner(*place).number] for place in self.trials}

    def flags(self, cell: str) -> str:
        """Write the flags that repeat a cell's winner on the last fold, whose models predict."""
        spec = next(spec for spec in self.task.settings.cells if cell_name(spec) == cell)
        values = self.space.candidates[cell][self.winner(cell, self.folds[-1]).number]
        words = [word for name, value in values.items() for word in (flag(name), str(value))]
        return shlex.join(["--cells", spec, *words])

    def findings(self) -> list[str]:
        where = ""
        if self.folds[1:]:
            where = " on the last fold"
        sentences = []
        for cell in self.cells:
            best = self.winner(cell, self.folds[-1])
            if best.score is None:
                sentences.append(f"Every finalist of {cell} diverged{where}, so it kept its defaults.")
            else:
                what = "The defaults" if best.number == DEFAULTS else f"Setting {best.number + 1}"
                sentences.append(
                    f"{what} won the search of {cell}{where}. "
                    f"To repeat that, replace `--tune` with `{self.flags(cell)}`."
                )
        return sentences

    def methods(self) -> str:
        ranges = listed([self._range(name) for name in self.space.names])
        stages = [
            f"{'all' if index == 0 else f'up to {size} of them'} were trained "
            + ("in full" if share == 1 else f"on 1/{round(1 / share)} of the updates")
            for index, (size, share) in enumerate(self.rounds)
        ]
        ending = f"In a search {stages[0]}."
        if stages[1:]:
            ending = (
                f"In successive halving, {', then '.join(stages)}, "
                "and the defaults always went on with the best of the others."
            )
        own = " Each fold had a search of its own." if self.folds[1:] else ""
        luck = ""
        if self.cells[1:] and self.task.settings.seeds > 1:
            luck = (
                f" In tests between cells, {SEARCH_NOISE:g} times each one's variance over seeds was added "
                "for the luck of its search."
            )
        return (
            f"{'Every cell' if self.cells[1:] else 'The cell'} was tuned over "
            f"{'the same ' if self.cells[1:] else ''}{counted(len(self.space.points), 'setting')}: the defaults, "
            f"and points of a scrambled Sobol sequence over {ranges}. {ending}{own} The validation "
            f"{self.metric.label} chose the winner, which was then fitted with "
            f"{'seeds' if self.task.settings.seeds > 1 else 'a seed'} that the search had not used.{luck}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Give what `results.json` keeps."""
        records, winners = [each for group in self.trials.values() for each in group], self.winners()
        return {
            "settings": len(self.space.points),
            "searched": self.space.names,
            "trials": len(records),
            "updates": sum(record.updates for record in records),
            "winners": {cell: [winners[cell, fold] for fold in self.folds] for cell in self.cells},
            "flags": {cell: self.flags(cell) for cell in self.cells},
        }

    def _range(self, name: str) -> str:
        if name == "init":
            used = {str(values[name]): None for each in self.space.candidates.values() for values in each}
            return f"the {LABELS[name]} ({listed(list(used), 'or')})"
        tried = [point[name] for point in self.space.points]
        span = f"{min(tried):g} to {max(tried):g}" if min(tried) < max(tried) else f"{tried[0]:g}"
        return f"the {LABELS[name]} ({span}{' times the usual weights' if name == 'hidden' else ''})"
