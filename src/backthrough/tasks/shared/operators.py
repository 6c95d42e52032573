"""Recurrent layers and boosted trees become ONNX's own operators.

A cell that has none becomes a `Scan`, whose body is its step as PyTorch's exporter translates it.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backthrough.cells import CELLS, Cell
from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.tasks.shared.boosted_trees import LEAF, BoostedTrees
from backthrough.tasks.shared.graph import OPSET, TREES_DOMAIN, Graph, compose, helper, onnx

NATIVE = ("rnn", "lstm", "gru", "peephole", "gru-cho")  # ONNX has an operator for each of these cells.


def tree_ensemble(graph: Graph, x: str, trees: BoostedTrees) -> str:
    """Give the prediction (cases, outputs) of `trees` for the float32 features `x`."""
    tree = np.repeat(np.arange(len(trees.roots)), [end - first for first, end in trees.spans()])
    node, leaf = np.arange(len(tree)) - trees.roots[tree], trees.feature == LEAF
    # A float32 is at most a threshold exactly if it is at most the float32 next below.
    near = trees.threshold.astype(np.float32)
    threshold = np.where(near > trees.threshold, np.nextafter(near, np.float32(-np.inf)), near)
    lists = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_modes": np.where(leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": np.maximum(trees.feature, 0),
        "nodes_values": threshold,
        "nodes_truenodeids": trees.children[:, 0],
        "nodes_falsenodeids": trees.children[:, 1],
        "target_treeids": tree[leaf],
        "target_nodeids": node[leaf],
        "target_ids": trees.outputs[tree[leaf]],
        "target_weights": trees.value[leaf],
        "base_values": trees.base,
    }
    attributes = {name: values.tolist() for name, values in lists.items()}
    return str(graph.TreeEnsembleRegressor(x, domain=TREES_DOMAIN, n_targets=len(trees.base), **attributes))


def layer_outputs(graph: Graph, x: str, layer: Any, lengths: str | None = None) -> str:
    """Give a layer's outputs at every step. Past the `lengths`, which two directions need, they mean nothing."""
    swap = [1, 0, 2] if layer.batch_first else [0, 1, 2]
    x, cells = graph.Transpose(x, perm=swap), iter(layer.cells)
    for cell in cells:
        ways = [recurrent(graph, x, cell)]
        if layer.bidirectional:
            backwards = recurrent(graph, graph.ReverseSequence(x, lengths), next(cells))
            ways.append(graph.ReverseSequence(backwards, lengths))
        x = graph.Concat(*ways, axis=2)
    return str(graph.Transpose(x, perm=swap))


def recurrent(graph: Graph, x: str, cell: Any) -> str:
    """The outputs (T, B, H) of `cell` along the time-major `x`."""
    name = next((name for name in NATIVE if type(cell) is CELLS[name]), None)
    if name is None:
        return _scanned(graph, x, cell)
    from_x, from_h, bias_x = cell.from_x.weight, cell.from_h.weight, cell.from_x.bias
    if name == "gru-cho":
        from_h = torch.cat([from_h, cell.from_reset.weight])
    bias_h = torch.zeros_like(bias_x) if cell.from_h.bias is None else cell.from_h.bias

    # Ours are stacked as i, f, g, o and r, z, n. ONNX wants i, o, f, g and z, r, n.
    operator, order = {"rnn": ("RNN", [0]), "lstm": ("LSTM", [0, 3, 1, 2]), "gru": ("GRU", [1, 0, 2])}[
        {"peephole": "lstm", "gru-cho": "gru"}.get(name, name)
    ]

    def stacked(weight: Tensor) -> Tensor:
        gates = [weight.chunk(len(order))[index] for index in order]
        if name == "gru-cho":  # its z weighs the candidate, and 1 − σ(a) = σ(−a)
            gates[0] = -gates[0]
        return torch.cat(gates)[None]

    inputs: list[Any] = [
        x,
        stacked(from_x),
        stacked(from_h),
        torch.cat([stacked(bias_x), stacked(bias_h)], dim=1),
    ]
    if name == "peephole":  # after the lengths and the two initial states
        inputs += ["", "", "", torch.cat([cell.peep_i, cell.peep_o, cell.peep_f])[None]]
    attributes = {"linear_before_reset": int(name == "gru")} if operator == "GRU" else {}
    outputs = getattr(graph, operator)(*inputs, hidden_size=cell.hidden_size, **attributes)
    return str(graph.Squeeze(outputs, [1]))


def _scanned(graph: Graph, x: str, cell: Cell) -> str:
    """Add `cell` along the time-major `x` to a `Graph`, from a state of zero. Returns its (T, B, H) outputs."""
    name = f"scan_{len(graph.nodes)}"
    body = compose.add_prefix_graph(_step(cell), f"{name}/")
    # Scan wants the states before the input, and each step's output after the new states.
    given = list(body.input)
    del body.input[:]
    body.input.extend([*given[1:], given[0]])
    output = body.output.add()
    output.CopyFrom(body.output[0])
    output.name = f"{name}/output"
    body.node.append(helper.make_node("Identity", [body.output[0].name], [output.name]))

    batch = graph.Shape(x, start=1, end=2)
    zeros = [graph.ConstantOfShape(graph.Concat(batch, [width], axis=0)) for width in cell.state_sizes]
    last = [f"{name}_last_{place}" for place in range(len(zeros))]
    graph.nodes.append(helper.make_node("Scan", [*zeros, x], [*last, name], body=body, num_scan_inputs=1))
    return name


def _step(cell: Cell) -> onnx.GraphProto:
    """Translate one step, for any size of batch."""
    arguments = tuple(torch.zeros(2, width) for width in (cell.input_size, *cell.state_sizes))
    shapes: Any = torch.export.ShapesCollection()
    for argument in arguments:
        shapes[argument] = {0: torch.export.Dim.DYNAMIC}
    step = deepcopy(cell).cpu().eval()
    try:
        with _quietly():
            traced = torch.export.export(step, arguments, dynamic_shapes=shapes, strict=False)
            program = torch.onnx.export(traced, dynamo=True, opset_version=OPSET, verbose=False)
    except ModuleNotFoundError as error:
        raise InputError(f"Exporting this cell needs ONNX Script. Run: {how_to_install('export')}") from error
    except Exception as error:  # The step is the user's code, and the exporter has many kinds of error.
        cause = str(error.__cause__ or error).strip().splitlines()[0].rstrip(".")
        raise InputError(
            f"The step of {type(cell).__name__} cannot be written as ONNX: {cause}. A step must not branch on "
            "its data, and may use only operations that torch.onnx.export knows."
        ) from error
    assert program is not None
    body: onnx.GraphProto = program.model_proto.graph
    # The exporter's notes hold lines and paths of the user's code.
    for part in (body, *body.node, *body.input, *body.output, *body.value_info, *body.initializer):
        del part.metadata_props[:]
    return body


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter lists the operators of absent libraries, and warns of its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
