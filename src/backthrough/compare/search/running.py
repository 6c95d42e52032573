"""A search makes the trials that the run folder lacks, round by round."""

import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from rich.console import Console

from backthrough.compare.dispatch import run_attempts
from backthrough.compare.fitter import Fitter
from backthrough.compare.progress import follow
from backthrough.compare.search.halving import entrants, plan_rounds
from backthrough.compare.search.outcome import Search
from backthrough.compare.search.space import Space
from backthrough.compare.trial import Attempt
from backthrough.console import duration, say
from backthrough.errors import InputError
from backthrough.runs import FitKey, RunFolder
from backthrough.runs.files import REMEDY
from backthrough.runs.search import read_trials, search_path, write_trials
from backthrough.settings import Execution
from backthrough.settings.common import MOST_SEEDS
from backthrough.wording import counted


def run_search(
    fitter: Fitter, space: Space, folder: RunFolder, execution: Execution, console: Console
) -> Search:
    """Search for every cell on every fold, each time with that fold's training and validation parts alone."""
    places = [(cell, fold) for fold in range(fitter.task.folds) for cell in fitter.cells]
    trials = {place: read_trials(search_path(folder, *place)) for place in places}
    search = Search(fitter.task, space, plan_rounds(len(space.points)), trials)
    _check_stored(search, folder)
    if finished := sum(map(len, trials.values())):
        say(console, f"Resuming the search in {folder.path}, with {counted(finished, 'trial')} finished.")
    started = time.monotonic()
    follow(console, _make_trials(fitter, search, folder, execution, console))
    if sum(map(len, trials.values())) > finished:
        say(console, f"The search took {duration(time.monotonic() - started)}.")
    return search


def _make_trials(
    fitter: Fitter, search: Search, folder: RunFolder, execution: Execution, console: Console
) -> Iterator[tuple[str, float]]:
    """Yield the share of the remaining work that is done, after each trial."""
    rounds, trials = search.rounds, search.trials
    work = len(trials) * sum(each.size * each.share for each in rounds)
    work -= sum(rounds[record.round].share for records in trials.values() for record in records)
    done = 0.0
    for index, (size, share) in enumerate(rounds):
        if not (attempts := _missing(search, index)):
            continue
        say(
            console,
            f"Search, round {index + 1} of {len(rounds)}: {counted(size, 'setting')} for each cell, "
            f"with {share:.0%} of the training",
        )
        with closing(run_attempts(fitter, attempts, execution, partial(say, console))) as records:
            for record in records:
                place = record.cell, record.fold
                trials[place].append(record)
                write_trials(search_path(folder, *place), trials[place])
                done += share
                yield "Searching", min(done / work, 1)


def _missing(search: Search, index: int) -> list[Attempt]:
    seed = search.task.settings.seed + MOST_SEEDS  # No fit that is judged can have this seed.
    share, attempts = search.rounds[index].share, []
    for (cell, fold), records in search.trials.items():
        made = {record.number for record in records if record.round == index}
        attempts += [
            Attempt(FitKey(cell, fold, seed), index, number, share, search.space.candidates[cell][number])
            for number in entrants(search.rounds, index, records, search.metric)
            if number not in made
        ]
    return attempts


def _check_stored(search: Search, folder: RunFolder) -> None:
    """Refuse any stored trial that this search would not have made, or would not have made yet."""
    for (cell, fold), records in search.trials.items():
        unexplained, candidates = list(records), search.space.candidates[cell]
        for index in range(len(search.rounds)):
            wanted = set(entrants(search.rounds, index, records, search.metric))
            for record in records:
                here = (record.cell, record.fold, record.round) == (cell, fold, index)
                if here and record.number in wanted and record.values == candidates[record.number]:
                    wanted.remove(record.number)
                    unexplained.remove(record)
            if wanted:
                break
        if unexplained:
            raise InputError(f"{search_path(folder, cell, fold)} holds trials of another search. {REMEDY}")
