"""A task offers a sample of validation cases, each with a donor whose data can take the place of its own.

Another case's values are used, and not zeros or a mean, as they move as real ones do. A model that scales a window
by its own history would take a flat stretch for a calm one, and so seem to need every row.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from backthrough.stats import Blocks, time_blocks

FEWEST_CASES, MOST_CASES = 48, 512
MOST_INPUTS = 24  # More are scrambled in so many runs of neighbours.
USUAL_INPUTS = 6  # With more than this, there are fewer cases.
FEWEST_BLOCKS = 5

Indices = NDArray[np.intp]


class Scramble(NamedTuple):
    """The donor gives these `columns`, or else all, at every step but the last `kept`."""

    columns: tuple[int, ...] | None
    kept: int = 0

    def applied(self, own: NDArray[Any], donor: NDArray[Any], *, joined: bool = True) -> NDArray[Any]:
        """Scramble (B, T, C) values, whose last step is the newest. Codes are not `joined`, as numbers are."""
        found, old = own.copy(), max(own.shape[1] - self.kept, 0)
        if self.columns is not None:
            columns = [column for column in self.columns if 0 <= column < own.shape[2]]
            found[:, :old, columns] = donor[:, :old, columns]
        elif old:
            found[:, :old] = _joined(own, donor, old) if joined and self.kept else donor[:, :old]
        return found

    def of_columns_from(self, first: int) -> "Scramble":
        """Give the same for an array that starts at a later column."""
        return self._replace(columns=self.columns and tuple(column - first for column in self.columns))


NOTHING = Scramble(())


def _joined(own: NDArray[Any], donor: NDArray[Any], old: int) -> NDArray[Any]:
    """Bend the donor's `old` steps to meet the case's first kept one, so that a slow column makes no jump there.

    With g = own − donor, step t gets donor[t] + β[t]·g[old], where β[t] regresses g[t] on g[old]. For a Gaussian
    process that is a draw given the kept step (Matheron's rule). β is 1 for a random walk, and 0 for white noise.
    """
    gaps = np.nan_to_num(own[:, : old + 1] - donor[:, : old + 1])
    size = np.einsum("btc,btc->bc", gaps, gaps)  # Series of all sizes have the same say.
    edge = gaps[:, old] / np.where(size > 0, size, 1)
    power = (edge * gaps[:, old]).sum(0)
    slope = np.einsum("btc,bc->tc", gaps[:, :old], edge) / np.where(power > 0, power, 1)
    # What is never negative must stay so.
    low, high = (extreme.reduce(extreme.reduce(own)) for extreme in (np.fmin, np.fmax))
    return np.asarray((donor[:, :old] + slope * gaps[:, old:]).clip(low, high))


@dataclass(frozen=True, kw_only=True)
class Sample:
    """A model is ready to run on some validation cases."""

    errors: Callable[[Scramble], NDArray[np.floating[Any]]]
    """Give each case's error, from 0 up."""
    error_name: str
    squared: bool = False
    """The errors are squares, and `error_name` is the root of their mean."""
    blocks: Blocks
    inputs: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Each input has these columns."""
    past: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The target's own past is scrambled as one more input, and has this name and these columns."""
    gaps: NDArray[np.floating[Any]] | None = None
    """Rows of the cases' values less their donors' show the columns that move together."""
    length: int
    """A case has at most this many steps."""
    lagged: bool = True
    """What is predicted follows the last step, so a lag means the same in every case."""
    step: float = 1
    """A step is this long, in `unit`."""
    unit: str = "steps"
    lookbacks: range | None = None
    """`--lookback` is the last of these, and might be any."""
    caveat: str = ""
    """This sentence says what is left out."""

    @property
    def window(self) -> int:
        """Count the steps of which a model reads every column."""
        return self.lookbacks[-1] if self.lookbacks else self.length

    def scrambled_inputs(self) -> dict[str, Scramble]:
        names, found = list(self.inputs), {}
        for run in np.array_split(np.arange(len(names)), min(len(names), MOST_INPUTS)) if names else ():
            name = names[run[0]] if len(run) == 1 else f"some of {names[run[0]]} to {names[run[-1]]}"
            found[name] = Scramble(tuple(column for at in run for column in self.inputs[names[at]]))
        return found


def affordable(cases: Indices, room: int, inputs: int = 0) -> Indices:
    """Draw about as many of the cases as there is `room` for, in their order and the same every time."""
    share = 3 * USUAL_INPUTS / (2 * USUAL_INPUTS + np.clip(inputs, USUAL_INPUTS, MOST_INPUTS))
    count = max(int(min(room, MOST_CASES) * share), FEWEST_CASES)
    return np.sort(np.random.default_rng(0).permutation(cases)[:count])


def donors_among(kinds: NDArray[Any]) -> Indices:
    """Give each case another of its kind, at random. One that is alone of its kind gets itself."""
    shuffled = np.random.default_rng(0).permutation(len(kinds))
    order = shuffled[np.argsort(kinds[shuffled], kind="stable")]
    _, firsts, counts = np.unique(kinds[order], return_index=True, return_counts=True)
    following = np.arange(1, len(order) + 1)
    following[firsts + counts - 1] = firsts
    return order[following][np.argsort(order)]


def blocks_from(groups: Indices, sequences: Indices) -> Blocks:
    """Make blocks of the cases' groups, or of their sequences if those are few, or else of stretches of them."""
    enough = (labels for labels in (groups, sequences) if len(np.unique(labels)) >= FEWEST_BLOCKS)
    labels = next(enough, None)
    return time_blocks(np.arange(len(groups))) if labels is None else Blocks.of(labels)
