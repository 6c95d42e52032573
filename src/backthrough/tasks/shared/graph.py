"""Building blocks of an ONNX graph, and a cell as a native recurrent operator where it has one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backthrough.cells import CELLS
from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.tasks.shared.boosted_trees import LEAF, BoostedTrees

try:
    import onnx
    import onnxruntime
    from onnx import compose, helper, numpy_helper

    from backthrough.tasks.shared.scan_operator import scanned
except ImportError as error:
    raise InputError(f"Exporting needs ONNX. Run: {how_to_install('export')}") from error

OPSET, IR_VERSION = 18, 8
NATIVE = ("rnn", "lstm", "gru", "peephole", "gru-cho")  # ONNX has an operator for each of these cells.
TREES_DOMAIN, TREES_OPSET = "ai.onnx.ml", 3
FLOAT, DOUBLE, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.INT64
Model = onnx.ModelProto


class Graph:
    """`graph.Add(a, b)` appends an operator and returns its output's name. Other values become constants."""

    def __init__(self, opset: int = OPSET) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []

    def __getattr__(self, operator: str) -> Any:
        def add(*inputs: Any, **attributes: Any) -> str:
            names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
            output = f"{operator.lower()}_{len(self.nodes)}"
            # ONNX Runtime 1.20 names a fused node after those it replaces, so each needs a name of its own.
            self.nodes.append(helper.make_node(operator, names, [output], output, **attributes))
            return output

        return add

    def input(self, name: str, kind: int, shape: list[str | int], meaning: str) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape, meaning))
        return name

    def output(self, name: str, value: str, shape: list[str | int], meaning: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.DOUBLE, shape, meaning))

    def linear(self, x: str, layer: nn.Linear) -> str:
        product: str = self.MatMul(x, layer.weight.T)
        return product if layer.bias is None else str(self.Add(product, layer.bias))

    def scan(self, step: Callable[..., list[str]], states: Sequence[str], x: str) -> list[str]:
        """Apply `step(graph, *states, x_t)` along the second axis of `x`, and give the last states, in float64."""
        body, name = Graph(self.opset), f"scan_{len(self.nodes)}"
        given = [f"input_{place}" for place in range(len(states) + 1)]
        inputs, outputs = (
            [helper.make_tensor_value_info(value, DOUBLE, None) for value in values]
            for values in (given, step(body, *given))
        )
        loop = compose.add_prefix_graph(
            helper.make_graph(body.nodes, name, inputs, outputs, body.constants), f"{name}/"
        )
        last = [f"{name}_last_{place}" for place in range(len(states))]
        self.nodes.append(
            helper.make_node("Scan", [*states, x], last, body=loop, num_scan_inputs=1, scan_input_axes=[1])
        )
        return last

    def model(self, metadata: dict[str, str]) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "forecast", self.inputs, self.outputs, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        if any(node.domain == TREES_DOMAIN for node in self.nodes):
            opsets.append(helper.make_opsetid(TREES_DOMAIN, TREES_OPSET))
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="backthrough"
        )
        helper.set_model_props(model, metadata)
        return model

    def _constant(self, value: Any) -> str:
        array = value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name


def session_for(model: Model) -> Any:
    """Check a model against the standard, and open it in ONNX Runtime."""
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def describe(value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    shape = ", ".join(dim.dim_param or str(dim.dim_value) for dim in tensor.shape.dim)
    return f"{value.name}: {helper.tensor_dtype_to_np_dtype(tensor.elem_type)} ({shape}), {value.doc_string}."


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


def recurrent(graph: Graph, x: str, cell: Any) -> str:
    """The outputs (T, B, H) of `cell` along the time-major `x`."""
    name = next((name for name in NATIVE if type(cell) is CELLS[name]), None)
    if name is None:
        if graph.opset < OPSET:
            raise InputError(
                f"A run of version 0.1 cannot export the cell {type(cell).__name__}. Compare again."
            )
        return scanned(graph, x, cell, OPSET)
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
