"""Where fits run: in this process, in several (joblib), or on a cluster (Dask).

Workers get the data with their work and send each fit back, so a cluster needs no shared disk, and only
the calling process writes to the run folder.
"""

import os
import pickle
import queue
import sys
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any, TypeVar

import cloudpickle
import joblib
import psutil

from backthrough.compare.cores import threads_for_a_fit
from backthrough.compare.fitter import Fitter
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
    threads, jobs = threads_for_a_fit(execution), min(execution.jobs or 1, len(keys))
    if jobs > 1:
        yield from _in_processes(refitter, keys, jobs, threads)
    else:
        yield from (refitter.fit(key, threads) for key in keys)


def _run(
    fitter: Fitter,
    work: Sequence[J],
    execution: Execution,
    here: Callable[[J, int], R],
    say: Callable[[str], None],
) -> Finished[R]:
    threads = threads_for_a_fit(execution)
    if not work:
        return
    if execution.cluster is not None:
        yield from _on_cluster(fitter, work, execution.cluster, execution.threads, say)
    elif execution.jobs is not None and execution.jobs > 1:
        yield from _in_processes(fitter, work, min(execution.jobs, len(work)), threads)
    else:
        for job in work:
            yield here(job, threads)


def _in_processes(fitter: Fitter | Refitter, work: Sequence[Job], jobs: int, threads: int) -> Finished[Any]:
    parcel = _pack(fitter)
    watch = {"initializer": _die_with, "initargs": (os.getpid(),)}
    with joblib.parallel_config("loky", inner_max_num_threads=threads, **watch):
        parallel = joblib.Parallel(jobs, return_as="generator_unordered", batch_size=1, pre_dispatch="n_jobs")
    try:
        yield from parallel(joblib.delayed(_fit)(parcel, job, threads) for job in work)
    except joblib.externals.loky.BrokenProcessPool as error:
        raise InputError(
            "A worker process was killed, perhaps for want of memory. Finished fits are kept: "
            "repeat the command with fewer --jobs, and without --overwrite, to resume."
        ) from error


def _die_with(parent: int) -> None:
    """End this worker if the comparison is killed, as nobody is left to store its fits."""

    def watch() -> None:
        # `os.getppid()` would not do: on Windows it goes on naming a parent that has died.
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        os._exit(1)

    if os.getpid() != parent:
        threading.Thread(target=watch, daemon=True).start()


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


def _fit(parcel: tuple[str, bytes], job: Job, threads: int) -> object:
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
