"""Where fits run: in this process, in several (loky), or on a cluster (Dask).

Workers get the data with their work and send each fit back, so a cluster needs no shared disk, and only
the calling process writes to the run folder.
"""

import pickle
import queue
import sys
import threading
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any, TypeVar

import cloudpickle

from backthrough.compare.cores import threads_for_a_fit
from backthrough.compare.fitter import Fitter
from backthrough.compare.processes import share
from backthrough.compare.progress import Progress
from backthrough.compare.trial import Attempt
from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.runs import FitKey
from backthrough.runs.refit import Refitter
from backthrough.runs.search import TrialRecord
from backthrough.settings import Execution
from backthrough.tasks import Arrays, Fit
from backthrough.version import __version__

Job = FitKey | Attempt
J = TypeVar("J", FitKey, Attempt)
R = TypeVar("R")
Finished = Generator[R, None, None]

CONNECT_SECONDS = 10
_LOOK_FOR_WORKERS_SECONDS = 1


def run_fits(
    fitter: Fitter, keys: Sequence[FitKey], execution: Execution, progress: Progress
) -> Finished[tuple[Fit, Arrays]]:
    """Make the fits, and yield each as it is finished."""

    def here(key: FitKey, threads: int) -> tuple[Fit, Arrays]:
        return fitter.fit(key, threads, partial(progress.batch, key), partial(progress.epoch, key))

    return _run(fitter, keys, execution, here, progress.say)


def run_attempts(
    fitter: Fitter, attempts: Sequence[Attempt], execution: Execution, say: Callable[[str], None]
) -> Finished[TrialRecord]:
    """Make trials of a search, and yield each as it is finished."""
    return _run(fitter, attempts, execution, fitter.attempt, say)


def run_refits(
    refitter: Refitter, keys: Sequence[FitKey], execution: Execution
) -> Finished[tuple[Fit, Arrays]]:
    """Make the refits. They read the run folder, so none goes to a cluster."""
    return _in_processes(refitter, keys, execution.jobs or 1, threads_for_a_fit(execution), refitter.fit)


def _run(
    fitter: Fitter,
    work: Sequence[J],
    execution: Execution,
    here: Callable[[J, int], R],
    say: Callable[[str], None],
) -> Finished[R]:
    if execution.cluster is not None and work:
        return _on_cluster(fitter, work, execution.cluster, execution.threads, say)
    return _in_processes(fitter, work, execution.jobs or 1, threads_for_a_fit(execution), here)


def _in_processes(
    fitter: Fitter | Refitter, work: Sequence[J], jobs: int, threads: int, here: Callable[[J, int], R]
) -> Finished[R]:
    if (others := min(jobs, len(work)) - 1) < 1:
        return (here(job, threads) for job in work)
    there = partial(_fit, _pack(fitter), threads=threads)
    return share(work, lambda job: here(job, threads), there, others, threads)


def check_cluster(address: str) -> None:
    """Refuse a cluster that does not answer, or that would train with other code than this."""
    with _connect(address) as client:
        _check_workers(client, client.nthreads())


def _check_workers(client: Any, workers: Collection[str]) -> None:
    found = (
        client.run(resolve_name, "backthrough.version:__version__", workers=[*workers], on_error="return")
        if workers
        else {}
    )
    for worker, version in found.items():
        if version != __version__ and not isinstance(
            version, OSError
        ):  # That is from a worker that has died.
            has = f"Backthrough {version}" if isinstance(version, str) else "no Backthrough"
            raise InputError(f"The worker {worker} has {has}. Install version {__version__} there.")


@contextmanager
def _connect(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError(f"--cluster needs Dask. Run: {how_to_install('cluster')}") from error
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from error
    with client:
        yield client


def _on_cluster(
    fitter: Fitter, work: Sequence[Job], address: str, threads: int | None, say: Callable[[str], None]
) -> Finished[Any]:
    """Hand each worker one job at a time. The scheduler would give it one for each of its threads."""
    with _connect(address) as client:
        from distributed import KilledWorker
        from distributed.client import FutureCancelledError

        if not client.nthreads():
            say("The cluster has no workers yet. Waiting for one.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            # As a task, and not scattered, the scheduler can hand it out again when its holder dies.
            parcel = client.submit(_hold, _pack(fitter), pure=False)
        waiting, worker_of, ended = deque(work), dict[Any, str](), queue.SimpleQueue[Any]()
        try:
            while waiting or worker_of:
                free = sorted(client.nthreads().keys() - worker_of.values())[: len(waiting)]
                _check_workers(client, free)  # One may have joined since the start.
                for worker in free:
                    place = {"workers": [worker], "allow_other_workers": True}  # The worker may die.
                    future = client.submit(
                        _fit_on_cluster, parcel, waiting.popleft(), threads, pure=False, **place
                    )
                    worker_of[future] = worker
                    future.add_done_callback(ended.put)
                with suppress(queue.Empty):
                    del worker_of[future := ended.get(timeout=_LOOK_FOR_WORKERS_SECONDS)]
                    yield future.result()
        except (KilledWorker, FutureCancelledError, OSError) as error:
            raise InputError(
                "The cluster lost its scheduler, or one fit lost worker after worker. "
                "Finished fits are kept: repeat the command without --overwrite to resume."
            ) from error


def _pack(fitter: Fitter | Refitter) -> tuple[str, bytes]:
    """The fitter as bytes, with a name by which a worker knows that it has unpacked them before."""
    classes = [c for cell in fitter.cells.values() if isinstance(cell, type) for c in cell.__mro__]
    # Workers cannot import a user's file, so its code travels too.
    own = {c.__module__ for c in classes if c.__module__.partition(".")[0] not in _INSTALLED}
    modules = [sys.modules[name] for name in own - cloudpickle.list_registry_pickle_by_value()]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return uuid.uuid4().hex, cloudpickle.dumps(fitter)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


_INSTALLED = {"backthrough", "torch", *sys.stdlib_module_names}
_unpacked: dict[str, Any] = {}
_one_fit = threading.Lock()  # a process has one random generator, and a Dask worker may have many threads


def _hold(parcel: tuple[str, bytes]) -> tuple[str, bytes]:
    return parcel


def _fit(parcel: tuple[str, bytes], job: Job, threads: int) -> Any:
    name, content = parcel
    with _one_fit:
        if name not in _unpacked:
            _unpacked.clear()
            _unpacked[name] = pickle.loads(content)
        fitter = _unpacked[name]
        return fitter.attempt(job, threads) if isinstance(job, Attempt) else fitter.fit(job, threads)


def _fit_on_cluster(parcel: tuple[str, bytes], job: Job, threads: int | None) -> object:
    from distributed import get_worker

    return _fit(parcel, job, threads or get_worker().state.nthreads)
