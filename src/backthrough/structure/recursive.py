"""Backpropagation through structure: a cell's step, once each way at each distinct node."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from backthrough.cells.loading import load_cell
from backthrough.cells.trees import TREE_CELLS, AnyTreeCell, ChildSumCell, TreeCell
from backthrough.engine.autograd import outside_dynamo, run_fused
from backthrough.engine.backend import Backend, Kernels, floating_point, why_not_fused
from backthrough.engine.ir.branching import Branching
from backthrough.engine.ir.graph import Program, Unsupported
from backthrough.engine.layout import Levels
from backthrough.engine.plans import Plan, plan_for, refusal, survey, warn_of_loop
from backthrough.engine.reference import NodeStep, fold
from backthrough.engine.tracing.trace import Step
from backthrough.engine.trial.trees import case_up_levels
from backthrough.errors import InputError
from backthrough.structure.forest import Forest
from backthrough.structure.limits import check_arity


class Recursive(nn.Module):
    """A cell, applied from the leaves to the roots of a forest.

    Args:
        cell: "rnn" (the folding encoder), "lstm" (N-ary), "child-sum", "gru", or a subclass of `TreeCell`
            or `ChildSumCell`.
        input_size: the width of a symbol's input.
        hidden_size: the width of a node's state.
        arity: the most children that a node may have. A child-sum cell takes any number, and ignores this.
        cell_options: further arguments for the cell.
    """

    def __init__(
        self,
        cell: str | type[AnyTreeCell],
        input_size: int,
        hidden_size: int,
        arity: int = 2,
        **cell_options: Any,
    ) -> None:
        super().__init__()
        if min(input_size, hidden_size) < 1:
            raise InputError(f"The sizes must be at least 1, not {input_size} and {hidden_size}.")
        kind = load_tree_cell(cell)
        self.cell: AnyTreeCell
        if issubclass(kind, ChildSumCell):
            self.cell = kind(input_size, hidden_size, **cell_options)
        else:
            check_arity(arity)
            self.cell = kind(input_size, hidden_size, arity, **cell_options)

    @property
    def arity(self) -> int | None:
        """This is the most children that a node may have, or None if there is no limit."""
        return self.cell.arity if isinstance(self.cell, TreeCell) else None

    def forward(self, forest: Forest, x: Tensor, *, all_nodes: bool = False) -> Tensor:
        """Return the (structures, H) states of the roots, or with `all_nodes` the (nodes, H) states of all.

        `x` has a row for each of `forest.symbols`, as `embedding(forest.symbols)` gives.
        """
        states: Tensor = self._states(forest, x)
        return states if all_nodes else states.index_select(0, forest.roots.to(states.device))

    def explain(self) -> str:
        """Say whether the fused kernels run, and if not, why."""
        plan = self._plan((), warn=False)[0]
        return f"Reference loop: {plan}." if isinstance(plan, str) else plan.describe()

    @outside_dynamo
    def _states(self, forest: Forest, x: Tensor) -> Tensor:
        if not isinstance(forest, Forest):
            raise InputError(f"The layer takes a Forest, as from_terms makes, not {type(forest).__name__}.")
        cell, levels = self.cell, forest.levels
        if self.arity is not None and levels.arity > self.arity:
            raise InputError(f"A node has {levels.arity:,} children, and the layer's arity is {self.arity}.")
        if x.shape != (levels.input_rows, cell.input_size):
            raise InputError(
                f"x must have a row for each of forest.symbols, so the shape "
                f"{levels.input_rows, cell.input_size}, not {tuple(x.shape)}."
            )
        plan, tensors = self._plan([x], warn=True)
        plain = partial(_fold, cell, partial(_step, cell))
        if isinstance(plan, str):
            warn_of_loop(cell)
            return plain(x, levels)

        def fused(kernels: Kernels[Levels], x: Tensor, levels: Levels, tensors: Sequence[Tensor]) -> Tensor:
            return run_fused(kernels, levels, [x, *plan.prologue(tensors)])[0]

        try:
            case = partial(case_up_levels, plan.kernels, plain, fused, levels, x, tensors)
            plan.trial.require(levels.inner_inputs, [x, *tensors], case)
        except Unsupported as cause:
            refusal(cell, cause)
            return plain(x, levels)
        return fused(plan.kernels, x, levels, tensors)

    def _plan(self, inputs: Sequence[Tensor], warn: bool) -> tuple[Plan | str, list[Tensor]]:
        """Return the plan, or why there is none, and the cell's tensors."""
        cell, found = self.cell, survey(self.cell)

        def describe() -> Step:
            return Step(
                partial(_step if isinstance(cell, TreeCell) else _both_steps, cell),
                cell,
                _branching(cell).signature(cell.input_size),
            )

        device, dtype = (inputs[0].device, inputs[0].dtype) if inputs else (torch.device("cpu"), None)
        cause = why_not_fused([*inputs, *floating_point(found.tensors)], narrow=False, func=True)
        plan = cause or plan_for(
            cell, found, "levels", describe, _up_levels, device=device, dtype=dtype, warn=warn
        )
        return plan, found.tensors


def _up_levels(backend: Backend, program: Program) -> Kernels[Levels]:
    return backend.up_levels(program)


def states_by_level(cell: AnyTreeCell, forest: Forest, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Run the reference loop. Return every node's output, and each level's states in turn, to differentiate by."""
    states: list[Tensor] = []

    def watched(x: Tensor, *below: Tensor) -> list[Tensor]:
        # With views, one state's gradient leaves out what passes through another of the same node.
        states.extend(new := [state.view_as(state) for state in _step(cell, x, *below)])
        return new

    return _fold(cell, watched, x, forest.levels), states


def _branching(cell: AnyTreeCell) -> Branching:
    if isinstance(cell, TreeCell):
        return Branching(tuple(cell.state_sizes), cell.arity)
    return Branching(tuple(cell.state_sizes), None, tuple(cell.message_sizes))


def _fold(cell: AnyTreeCell, step: NodeStep, x: Tensor, levels: Levels) -> Tensor:
    message = partial(_message, cell) if isinstance(cell, ChildSumCell) else None
    return fold(step, message, _branching(cell), x, levels)[0]


def _step(cell: AnyTreeCell, x: Tensor, *below: Tensor) -> list[Tensor]:
    """Call a cell on the sums of the messages, or on the first child's states, the second's and so on."""
    count = len(cell.states)
    given = below if isinstance(cell, ChildSumCell) else [below[k::count] for k in range(count)]
    if (states := _shaped(cell(x, *given), x, cell.state_sizes)) is None:
        raise InputError(
            f"{type(cell).__name__}.forward must return one tensor for each of its states {cell.states}, "
            "shaped as a child's is."
        )
    return states


def _message(cell: ChildSumCell, x: Tensor, *child: Tensor) -> list[Tensor]:
    if not (messages := _shaped(cell.message(x, *child), x, cell.message_sizes)):
        raise InputError(
            f"{type(cell).__name__}.message must return a tensor of each width in its message_sizes, "
            f"{tuple(cell.message_sizes)}, with a row for each row of x."
        )
    return messages


def _both_steps(cell: Any, x: Tensor, *rows: Tensor) -> list[Tensor]:
    """Take a child-sum cell's two steps side by side, so that they are one program with one list of weights."""
    count = len(cell.states)
    return [*_step(cell, x, *rows[count:]), *_message(cell, x, *rows[:count])]


def _shaped(returned: Any, x: Tensor, widths: Sequence[int]) -> list[Tensor] | None:
    """List what a cell returned, or return None unless that is a tensor of each width."""
    tensors = list(returned) if isinstance(returned, tuple | list) else [returned]
    shapes = [getattr(tensor, "shape", None) for tensor in tensors]
    return tensors if shapes == [(x.shape[0], width) for width in widths] else None


def load_tree_cell(cell: str | type[AnyTreeCell], others: Sequence[str] = ()) -> type[AnyTreeCell]:
    """Find the class that `cell` names. `others` are names that the caller knows besides."""
    if isinstance(cell, str) and ":" not in cell:
        if cell.lower() not in TREE_CELLS:
            names = ", ".join([*TREE_CELLS, *others])
            raise InputError(f"There is no tree cell {cell!r}. Use {names}, or file.py:Class for your own.")
        return TREE_CELLS[cell.lower()]
    found = load_cell(cell)
    if not issubclass(found, TreeCell | ChildSumCell):
        raise InputError(
            f"{found.__name__} is a cell over time. Trees need a backthrough.structure.TreeCell or ChildSumCell."
        )
    return found
