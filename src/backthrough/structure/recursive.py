"""Backpropagation through structure: a cell's step, once each way at each distinct node."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from backthrough.cells.loading import load_cell
from backthrough.cells.trees import TREE_CELLS, TreeCell
from backthrough.engine.autograd import outside_dynamo, run_fused
from backthrough.engine.backend import Backend, Kernels, floating_point, why_not_fused
from backthrough.engine.ir.graph import Program, Signature
from backthrough.engine.layout import Levels
from backthrough.engine.plans import Plan, plan_for, survey
from backthrough.engine.reference import fold
from backthrough.engine.tracing.trace import Step
from backthrough.errors import InputError
from backthrough.structure.forest import Forest
from backthrough.structure.limits import check_arity


class Recursive(nn.Module):
    """A cell, applied from the leaves to the roots of a forest.

    Args:
        cell: "rnn" (the folding encoder), "lstm" (N-ary), "child-sum", "gru", or a subclass of `TreeCell`.
        input_size: the width of a symbol's input.
        hidden_size: the width of a node's state.
        arity: the most children that a node may have.
        cell_options: further arguments for the cell.
    """

    def __init__(
        self,
        cell: str | type[TreeCell],
        input_size: int,
        hidden_size: int,
        arity: int = 2,
        **cell_options: Any,
    ) -> None:
        super().__init__()
        check_arity(arity)
        if min(input_size, hidden_size) < 1:
            raise InputError(f"The sizes must be at least 1, not {input_size} and {hidden_size}.")
        self.cell = load_tree_cell(cell)(input_size, hidden_size, arity, **cell_options)

    def forward(self, forest: Forest, x: Tensor, *, all_nodes: bool = False) -> Tensor:
        """Return the (structures, H) states of the roots, or with `all_nodes` the (nodes, H) states of all.

        `x` has a row for each of `forest.symbols`, as `embedding(forest.symbols)` gives.
        """
        states: Tensor = self._states(forest, x)
        return states if all_nodes else states.index_select(0, forest.roots.to(states.device))

    def explain(self) -> str:
        """Say whether the fused kernels run, and if not, why."""
        plan = self._plan((), warn=False)[0]
        return f"Reference loop: {plan}." if isinstance(plan, str) else plan.kernels.describe()

    @outside_dynamo
    def _states(self, forest: Forest, x: Tensor) -> Tensor:
        if not isinstance(forest, Forest):
            raise InputError(f"The layer takes a Forest, as from_terms makes, not {type(forest).__name__}.")
        cell, levels = self.cell, forest.levels(self.cell.arity)
        if x.shape != (levels.input_rows, cell.input_size):
            raise InputError(
                f"x must have a row for each of forest.symbols, so the shape "
                f"{levels.input_rows, cell.input_size}, not {tuple(x.shape)}."
            )
        plan, tensors = self._plan([x], warn=True)
        if isinstance(plan, str):
            return fold(partial(_step, cell), x, cell.state_sizes, levels)[0]
        return run_fused(plan.kernels, levels, [x, *plan.prologue(tensors)])[0]

    def _plan(self, inputs: Sequence[Tensor], warn: bool) -> tuple[Plan | str, list[Tensor]]:
        """Return the plan, or why there is none, and the cell's tensors."""
        cell, found = self.cell, survey(self.cell)

        def describe() -> Step:
            return Step(
                partial(_step, cell), cell, Signature((cell.input_size, *cell.state_sizes * cell.arity))
            )

        device = inputs[0].device if inputs else torch.device("cpu")
        cause = why_not_fused([*inputs, *floating_point(found.tensors)])
        plan = cause or plan_for(cell, found, "levels", describe, _up_levels, device=device, warn=warn)
        return plan, found.tensors


def _up_levels(backend: Backend, program: Program) -> Kernels[Levels]:
    return backend.up_levels(program)


def states_by_level(cell: TreeCell, forest: Forest, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Run the reference loop. Return every node's output, and each level's states in turn, to differentiate by."""
    states: list[Tensor] = []

    def watched(x: Tensor, *below: Tensor) -> list[Tensor]:
        # With views, one state's gradient leaves out what passes through another of the same node.
        states.extend(new := [state.view_as(state) for state in _step(cell, x, *below)])
        return new

    return fold(watched, x, cell.state_sizes, forest.levels(cell.arity))[0], states


def _step(cell: TreeCell, x: Tensor, *below: Tensor) -> list[Tensor]:
    """Call a cell on the first child's states, the second's and so on, and check what it returns."""
    count = len(cell.states)
    returned = cell(x, *(below[k::count] for k in range(count)))
    states = list(returned) if isinstance(returned, tuple | list) else [returned]
    if [getattr(state, "shape", None) for state in states] != [state.shape for state in below[:count]]:
        raise InputError(
            f"{type(cell).__name__}.forward must return one tensor for each of its states {cell.states}, "
            "shaped as a child's is."
        )
    return states


def load_tree_cell(cell: str | type[TreeCell], others: Sequence[str] = ()) -> type[TreeCell]:
    """Find the class that `cell` names. `others` are names that the caller knows besides."""
    if isinstance(cell, str) and ":" not in cell:
        if cell.lower() not in TREE_CELLS:
            names = ", ".join([*TREE_CELLS, *others])
            raise InputError(f"There is no tree cell {cell!r}. Use {names}, or file.py:Class for your own.")
        return TREE_CELLS[cell.lower()]
    found = load_cell(cell)
    if not issubclass(found, TreeCell):
        raise InputError(
            f"{found.__name__} is a cell over time. Trees need a backthrough.structure.TreeCell."
        )
    return found
