"""These functions decide which cases share a batch."""

import numpy as np

from backthrough.tasks.shared.arrays import Indices

_JITTER = 0.15


def shuffled(count: int, size: int, rng: np.random.Generator) -> list[Indices]:
    return np.array_split(rng.permutation(count), -(-count // size))


def bucketed(lengths: Indices, size: int, rng: np.random.Generator) -> list[Indices]:
    """Make batches of like length, so that little is padding. Their members and order differ from call to call."""
    order = np.argsort(_blurred(lengths, rng))
    return _in_any_order(np.array_split(order, -(-len(order) // size)), rng)


def whole_groups(lengths: Indices, groups: Indices, size: int, rng: np.random.Generator) -> list[Indices]:
    """Make batches of about `size` cases that split no group. Groups of like length go together."""
    _, groups, counts = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(_blurred(np.bincount(groups, lengths) / counts, rng))
    batch = np.empty_like(order)
    batch[order] = (np.cumsum(counts[order]) - counts[order] // 2 - 1) // size  # where its middle falls
    rows = np.argsort(batch[groups], kind="stable")
    return _in_any_order(np.split(rows, np.flatnonzero(np.diff(batch[groups][rows])) + 1), rng)


def by_length(lengths: Indices, steps: int) -> list[Indices]:
    """Make batches for prediction that hold at most `steps` steps with their padding, or else one case."""
    order = np.argsort(-lengths, kind="stable")
    batches, start = [], 0
    while start < len(order):
        size = max(1, steps // max(1, lengths[order[start]]))
        batches.append(order[start : start + size])
        start += size
    return batches


def _blurred(lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.asarray((lengths + 1) * rng.uniform(1 - _JITTER, 1 + _JITTER, len(lengths)))


def _in_any_order(batches: list[Indices], rng: np.random.Generator) -> list[Indices]:
    return [batches[at] for at in rng.permutation(len(batches))]
