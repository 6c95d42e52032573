"""A fit gives the same numbers in whichever process it runs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from threadpoolctl import threadpool_limits


def entropy(seed: int | None, fold: int) -> np.random.SeedSequence:
    """Seed a fit. It is the same for every cell, so that they all see the same batches."""
    return np.random.SeedSequence([seed or 0, fold])


def seed_torch(seed: int | None, fold: int) -> None:
    torch.manual_seed(int(entropy(seed, fold).generate_state(1)[0]))


@contextmanager
def isolated(threads: int) -> Iterator[None]:
    """Fix the number of threads, and give the caller's threads and random state back afterwards."""
    before = torch.get_num_threads()
    try:
        with threadpool_limits(threads), torch.random.fork_rng(devices=[]):
            torch.set_num_threads(threads)
            yield
    finally:
        torch.set_num_threads(before)


def one_thread() -> AbstractContextManager[object]:
    """L-BFGS needs this. It calls SciPy's BLAS and NumPy's in turn, whose threads each spin while the other's work."""
    limit: AbstractContextManager[object] = threadpool_limits(1)
    return limit
