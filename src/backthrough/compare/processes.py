"""This process shares its work with others on the machine. It starts at once, while they are still importing."""

import multiprocessing
import os
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Future
from functools import cache, partial
from typing import Any, TypeVar

from joblib.externals import loky

from backthrough.errors import InputError
from backthrough.lifetime import begin_worker

J = TypeVar("J")
R = TypeVar("R")

IDLE_SECONDS = 300  # A worker waits so long for more, as from a search's next round or the refits.
_THREAD_LIMITS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"


def share(
    work: Iterable[J], here: Callable[[J], R], there: Callable[[J], R], others: int, threads: int
) -> Generator[R, None, None]:
    """Yield each job's result, from `here` in this process or from `there` in one of `others`, whichever is free."""
    if multiprocessing.current_process().daemon:  # A pool's worker may have no children.
        others = 0
    waiting, workers = deque(work), [_worker(os.getpid(), number, threads) for number in range(others)]
    ended: queue.SimpleQueue[Future[R]] = queue.SimpleQueue()
    left = len(waiting)

    def take() -> J | None:
        try:
            return waiting.popleft()
        except IndexError:
            return None

    def feed(worker: Any, done: Future[R] | None = None) -> None:
        """A thread of the worker's calls this, so that it does not wait for a job of ours to end."""
        if (job := take()) is not None:
            try:
                worker.submit(there, job).add_done_callback(partial(feed, worker))
            except RuntimeError:  # It has died, so another takes the job.
                waiting.appendleft(job)
                _worker.cache_clear()
        if done:
            ended.put(done)

    try:
        for worker in workers:
            feed(worker)
        while left:
            job = take() if ended.empty() else None
            yield ended.get().result() if job is None else here(job)
            left -= 1
    except KeyboardInterrupt:
        while not ended.empty():  # What the others finished meanwhile is not lost.
            if not (done := ended.get()).exception():
                yield done.result()
        raise
    except BrokenExecutor as error:
        raise InputError(
            "A worker process was killed, perhaps for want of memory. Finished fits are kept: "
            "repeat the command with fewer --jobs, and without --overwrite, to resume."
        ) from error
    finally:
        # A child of `multiprocessing` could not end while its own workers waited for more.
        if left or multiprocessing.parent_process():
            waiting.clear()
            _worker.cache_clear()
            for worker in workers:
                worker.shutdown(kill_workers=True)


@cache
def _worker(parent: int, number: int, threads: int) -> Any:
    """A fork inherits this cache but not the threads that serve it, so each `parent` has its own workers."""
    limits = dict.fromkeys(_THREAD_LIMITS, str(threads))
    return loky.ProcessPoolExecutor(
        1, timeout=IDLE_SECONDS, initializer=begin_worker, initargs=(parent,), env=limits
    )
