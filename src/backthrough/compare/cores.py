"""Share the cores between fits that run at once, and the threads of each."""

from dataclasses import replace
from functools import partial

import joblib
import psutil
import torch

from backthrough.compare.fitter import Fitter
from backthrough.memory import memory_limit
from backthrough.settings import Execution
from backthrough.training.outline import outline

# About half of a small model's update is outside the kernels, so no number of threads makes it twice as fast.
SMALL_WEIGHTS = 250_000
FEWEST_UPDATES = 5_000  # With fewer in all, starting the processes can cost more than they save.


def threads_for_a_fit(execution: Execution) -> int:
    if execution.threads is not None:
        return execution.threads
    if execution.jobs is None or execution.jobs == 1:
        return torch.get_num_threads()
    return max(1, int(joblib.cpu_count(only_physical_cores=True)) // execution.jobs)


def side_by_side(fitter: Fitter, execution: Execution) -> Execution:
    """Run small fits at once, unless the user has said how the work is to be spread.

    The threads, on which the results depend, follow from sizes alone. Memory only limits the number of processes.
    """
    cores, fits = torch.get_num_threads(), sum(key.name in fitter.cells for key in fitter.plan())
    left_open = (execution.jobs, execution.threads, execution.cluster, execution.device) == (
        None,
        None,
        None,
        "cpu",
    )
    # A user's cell may count on running in the user's process.
    if (
        not left_open
        or min(cores, fits) < 2
        or fitter.task.settings.own_cells
        or not _is_small(fitter)
        or fits * _updates(fitter) < FEWEST_UPDATES
    ):
        return execution
    # A process may grow to twice this one, which holds the data, and half of the memory stays free.
    room = memory_limit() // (4 * psutil.Process().memory_info().rss)
    return replace(execution, jobs=max(1, min(fits, cores, room)), threads=max(1, cores // fits))


def _updates(fitter: Fitter) -> int:
    fold = fitter.fold(0)
    return fold.updates_an_epoch() * int(fold.settings.epochs)


def _is_small(fitter: Fitter) -> bool:
    preparation = fitter.fold(0).preparation
    models = (
        outline(partial(preparation.build, cell, fitter.hidden[name])) for name, cell in fitter.cells.items()
    )
    return all(model is not None and preparation.count_weights(model) <= SMALL_WEIGHTS for model in models)
