"""Starting weights that let the gradient travel further.

Nothing here knows a cell's layout. Which weights are recurrent, which gate keeps the memory and where its
bias lies are all read off the gradients of the cell's own step, so a user's marked cell is served too.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Literal, NamedTuple, Protocol, get_args, runtime_checkable

import torch
from torch import Tensor, nn

from backthrough.cells import CANDIDATE, RNN, Cell, observe
from backthrough.errors import InputError
from backthrough.nn.inspection import Layer, cells_of, recurrent_layers
from backthrough.training.recurrence import recurrent_matrices

Scheme = Literal["default", "orthogonal", "forget-bias", "chrono"]

FORGET_BIAS = 1.0  # Gers, Schmidhuber and Cummins 2000


def initialise(model: nn.Module, scheme: Scheme, *, steps: int | None = None) -> None:
    """Redraw some weights of every recurrent layer in `model`, in place.

    "orthogonal"   each gate's recurrent matrix is a random orthogonal one
    "forget-bias"  the gate that keeps the memory starts at sigmoid(1)
    "chrono"       the units start with time scales spread evenly up to `steps` (Tallec and Ollivier 2018)

    A cell with no marked gate on its memory, such as `rnn`, gets "orthogonal" in place of the last two. A
    warning names any other such cell, and any layer that was left as it was.
    """
    if scheme not in get_args(Scheme):
        raise InputError(f"There is no scheme {scheme!r}. Use one of {', '.join(get_args(Scheme))}.")
    if scheme == "default":
        return
    if scheme == "chrono" and (steps is None or steps < 1):
        raise InputError("The chrono scheme needs `steps`, the longest dependency to expect, of 1 or more.")
    layers = recurrent_layers(model)
    # A trial on copies comes first, so that a refusal leaves every weight as it was.
    shortfalls = {name: shortfall(layer, scheme) for name, layer in layers.items()}
    for name, found in shortfalls.items():
        if found and found.cure:
            raise InputError(f"{name or 'The layer'} cannot be initialised, as {found.cause}. {found.cure}.")
    for name, layer in layers.items():
        cells = cells_of(layer)
        changed = [_initialise_cell(cell, scheme, steps or 1) for cell in cells]
        if (found := shortfalls[name]) and not (all(changed) and isinstance(cells[0], RNN)):
            outcome = (
                "Its recurrent matrices were made orthogonal instead" if any(changed) else "It is unchanged"
            )
            warnings.warn(
                f"The scheme {scheme!r} does not apply to {name or 'the layer'}, as {found.cause}. {outcome}.",
                stacklevel=2,
            )


class Shortfall(NamedTuple):
    """Why a scheme would not do for a layer what it promises."""

    cause: str
    cure: str | None = None  # Where the user can cure it, `initialise` refuses and says how.


@runtime_checkable
class SetsRetention(Protocol):
    """A cell whose memory decays at a rate of its own, and not by a sigmoid gate, sets that rate itself."""

    def set_retention(self, logits: Tensor) -> None:
        """Let each unit keep σ(logits) of its memory a step."""


class _NoBias(Exception):
    pass


def shortfall(layer: Layer, scheme: str) -> Shortfall | None:
    """Try a scheme on a copy of a layer."""
    cells = cells_of(layer)
    own = {weight.data_ptr() for weight in layer.parameters()}
    if any(weight.data_ptr() not in own for cell in cells for weight in cell.parameters()):
        return Shortfall("some of its weights are computed from others", "Initialise before parametrising")
    if not all(any(weight.requires_grad for weight in cell.parameters()) for cell in cells):
        return Shortfall("it has no weights that are trained")
    try:
        with torch.random.fork_rng([]):
            applied = {_initialise_cell(deepcopy(cell).cpu(), scheme, 2) for cell in cells}
    except _NoBias as gate:
        return Shortfall(
            f"its gate '{gate}' has no bias that adds to each unit before a sigmoid", "Give it one"
        )
    if applied == {scheme}:
        return None
    if scheme == "orthogonal":
        return Shortfall("it has no recurrent matrix")
    return Shortfall("no gate marked with `self.gate` keeps its memory")


@torch.enable_grad()
def _initialise_cell(cell: Cell, scheme: str, steps: int) -> str | None:
    """Return the scheme that was applied, if any was."""
    if not any(weight.requires_grad for weight in cell.parameters()):
        return None
    if scheme != "orthogonal" and isinstance(cell, SetsRetention):
        cell.set_retention(_retention_logits(scheme, cell.hidden_size, steps))
        return scheme
    keeps, writes = ({}, []) if scheme == "orthogonal" else _roles(cell)
    if not keeps:
        return "orthogonal" if _make_orthogonal(cell) else None
    ((gate, sign),) = keeps.items()
    logits = _retention_logits(scheme, _gates_at_rest(cell)[gate].numel(), steps)
    _set_bias(cell, gate, sign * logits)
    for gate in writes if scheme == "chrono" else ():
        with suppress(_NoBias):  # An exponential input gate is no sigmoid, and normalises itself.
            _set_bias(cell, gate, -logits)  # It lets in 1/τ.
    return scheme


def _retention_logits(scheme: str, units: int, steps: int) -> Tensor:
    if scheme == "chrono":  # A unit keeps 1 − 1/τ, for τ in [2, steps].
        return torch.empty(units).uniform_(1, max(steps - 1, 1)).log()
    return torch.full((units,), FORGET_BIAS)


def _weights(cell: Cell, dim: int) -> list[Tensor]:
    return [weight for weight in cell.parameters() if weight.dim() == dim and weight.requires_grad]


def _at_rest(cell: Cell, batch: int = 1) -> list[Tensor]:
    """A zero input and zero states."""
    like = next(cell.parameters())
    return [like.new_zeros(batch, size) for size in (cell.input_size, *cell.state_sizes)]


def _step(cell: Cell, arguments: Sequence[Tensor]) -> tuple[Tensor, ...]:
    new = cell(*arguments)
    return (new,) if isinstance(new, Tensor) else tuple(new)


def _slopes(output: Tensor, inputs: Sequence[Tensor], create_graph: bool = False) -> Sequence[Tensor]:
    if not (output.requires_grad and inputs):
        return [torch.zeros_like(tensor) for tensor in inputs]
    return torch.autograd.grad(
        output.sum(), inputs, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )


def _make_orthogonal(cell: Cell) -> bool:
    """Redraw the parts of the recurrent matrices that a zero input leaves in use. Say whether there were any."""
    x, *states = _at_rest(cell, batch=64)
    states = [torch.randn_like(state).requires_grad_() for state in states]
    parts = _step(cell, [x, *states])
    new = torch.cat(parts, -1)
    weights, found = recurrent_matrices(_weights(cell, 2), states, parts), False
    for weight, slope in zip(weights, _slopes(new * torch.randn_like(new), weights), strict=True):
        rows, columns = (slope.any(axis).nonzero()[:, 0] for axis in (1, 0))
        for some_rows in rows.split(cell.hidden_size) if len(rows) else ():
            for some_columns in columns.split(cell.hidden_size):
                block = nn.init.orthogonal_(torch.empty(len(some_rows), len(some_columns)))
                weight.detach()[some_rows[:, None], some_columns] = block.to(weight)
                found = True
    return found


def _roles(cell: Cell) -> tuple[dict[str, int], list[str]]:
    """Find the gate that keeps the memory, with −1 if it does so by closing, and the others that write to it."""
    x, *states = _at_rest(cell, batch=16)
    noise = torch.Generator().manual_seed(0)
    in_use = [x, *(torch.randn(state.shape, generator=noise).to(state) for state in states)]
    # The last state is the default memory, but may be a constant. And a gate may act only on a memory in use.
    for memory in dict.fromkeys([cell.memory, *reversed(cell.states)]):
        for arguments in _at_rest(cell), in_use:
            keeps, writes = _roles_at(cell, arguments, cell.states.index(memory))
            if keeps:
                return keeps, writes
    return {}, []


def _roles_at(cell: Cell, arguments: list[Tensor], index: int) -> tuple[dict[str, int], list[str]]:
    marks: dict[str, Tensor] = {}

    def free(name: str, value: Tensor) -> Tensor:
        return marks.setdefault(name, torch.full_like(value, 0.5).requires_grad_())

    memory = arguments[1 + index].requires_grad_()
    with observe(free):
        new = _step(cell, arguments)[index]
    gates = {name: value for name, value in marks.items() if name != CANDIDATE}

    def effects(source: Tensor) -> dict[str, int]:
        # The sign of d²(new memory) / d(source) d(gate), where there is any.
        (path,) = _slopes(new, [source], create_graph=True)
        slopes = zip(gates, _slopes(path, list(gates.values())), strict=True)
        return {name: int(slope.sum().sign()) for name, slope in slopes if slope.any()}

    keeps = effects(memory)
    writes = effects(marks[CANDIDATE]) if CANDIDATE in marks else {}
    if len(keeps) > 1:  # an unmarked candidate lets a reset gate pass for one that keeps: take the strongest
        (path,) = _slopes(new, [memory], create_graph=True)
        strongest = max(keeps, key=lambda name: float(_slopes(path, [gates[name]])[0].sum().abs()))
        keeps = {strongest: keeps[strongest]}
    return keeps, [name for name, sign in writes.items() if sign > 0 and name not in keeps]


def _gates_at_rest(cell: Cell) -> dict[str, Tensor]:
    marks: dict[str, Tensor] = {}
    with observe(marks.setdefault):
        _step(cell, _at_rest(cell))
    return marks


def _set_bias(cell: Cell, gate: str, logits: Tensor) -> None:
    """Move a gate's bias so that, at rest, the gate is `sigmoid(logits)`."""
    now = _gates_at_rest(cell)[gate].flatten().logit()
    # Weigh unit j by j + 1: a bias then has just that gradient, which tells whose it is.
    tags = torch.arange(1, len(now) + 1).to(now)
    biases = _weights(cell, 1)
    for bias, slope in zip(biases, _slopes(now * tags, biases), strict=True):
        places = slope.nonzero()[:, 0]
        places = places[slope[places].argsort()]
        if len(places) == len(now) == len(logits) and torch.allclose(slope[places], tags, rtol=1e-3):
            bias.detach()[places] += logits.to(now) - now.detach()
            return
    raise _NoBias(gate)
