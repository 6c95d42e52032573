"""Every export is built as a `Graph`, and handed over only once ONNX Runtime has reproduced the model with it.

Values go in and out as float64, because a change of 0.01 on a level of a million is lost in float32. A network
is float32, as ONNX Runtime's recurrent operators require.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.tasks.shared.arrays import Floats

try:
    import onnx
    import onnxruntime
    from onnx import compose, helper, numpy_helper
except ImportError as error:
    raise InputError(f"Exporting needs ONNX. Run: {how_to_install('export')}") from error

# Others take ONNX from here, so that its absence is explained.
__all__ = ["compose", "helper", "onnx"]

OPSET, IR_VERSION = 18, 8
TREES_DOMAIN, TREES_OPSET = "ai.onnx.ml", 3
FLOAT, DOUBLE, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.INT64
TOLERANCE = 1e-4


class Example(NamedTuple):
    """The file must give these `outputs`, to `TOLERANCE` times the `scale`. Inputs that it lacks are left out."""

    inputs: Mapping[str, object]
    outputs: Sequence[Floats]
    scale: Floats | float = 1.0  # An array is set against the outputs' first axes.
    cases: Any = ...  # This index picks the rows that count from the file's outputs.


class Graph:
    """`graph.Add(a, b)` appends an operator and returns its output's name. Other values become constants."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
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

    def scan(self, step: Callable[..., list[str]], states: Sequence[str], x: str) -> list[str]:
        """Apply `step(graph, *states, x_t)` along the second axis of `x`, and give the last states, in float64."""
        body, name = Graph(), f"scan_{len(self.nodes)}"
        given = [f"input_{place}" for place in range(len(states) + 1)]
        inputs, outputs = (
            [helper.make_tensor_value_info(value, DOUBLE, None) for value in values]
            for values in (given, step(body, *given))
        )
        loop = compose.add_prefix_graph(
            helper.make_graph(body.nodes, name, inputs, outputs, [*body.constants.values()]), f"{name}/"
        )
        last = [f"{name}_last_{place}" for place in range(len(states))]
        self.nodes.append(
            helper.make_node("Scan", [*states, x], last, body=loop, num_scan_inputs=1, scan_input_axes=[1])
        )
        return last

    def model(self, metadata: Mapping[str, object]) -> onnx.ModelProto:
        graph = helper.make_graph(
            self.nodes, "forecast", self.inputs, self.outputs, [*self.constants.values()]
        )
        opsets = [helper.make_opsetid("", OPSET)]
        if any(node.domain == TREES_DOMAIN for node in self.nodes):
            opsets.append(helper.make_opsetid(TREES_DOMAIN, TREES_OPSET))
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="backthrough"
        )
        helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
        onnx.checker.check_model(model, full_check=True)
        return model

    def checked(
        self, metadata: Mapping[str, object], examples: Iterable[Example], unit: str
    ) -> tuple[bytes, list[str]]:
        """Return the file, and lines that describe it. `unit` words the examples' scale."""
        content, differences = self.model(metadata).SerializeToString(), []
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        for inputs, outputs, scale, cases in examples:
            results = session.run(None, {value.name: inputs[value.name] for value in self.inputs})
            for ours, padded in zip(outputs, results, strict=True):
                theirs = padded[cases].reshape(ours.shape)
                gap = np.where(np.isnan(ours) & np.isnan(theirs), 0, np.abs(theirs - ours))
                differences.append(np.max(gap.T / np.transpose(scale)))
        if not (worst := np.max(differences)) <= TOLERANCE:
            raise InputError(
                f"Nothing was written: ONNX Runtime differs from the model by {worst:.1e} {unit}, and the limit is "
                f"{TOLERANCE:.0e}."
            )
        return content, [
            *(f"Input {_describe(value)}" for value in self.inputs),
            *(f"Output {_describe(value)}" for value in self.outputs),
            f"ONNX Runtime agrees with the model to {worst:.0e} {unit}, on random batches of several shapes.",
        ]

    def _constant(self, value: Any) -> str:
        array = value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)
        tensor = numpy_helper.from_array(array)
        # Named by its content, a table that serves twice is stored once.
        name = tensor.name = f"constant_{hashlib.sha256(tensor.SerializeToString()).hexdigest()[:16]}"
        self.constants[name] = tensor
        return name


def no_graph(name: str) -> InputError:
    return InputError(f"{name} has no form in ONNX. Export another model with --model, or use `predict`.")


def _describe(value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    shape = ", ".join(dim.dim_param or str(dim.dim_value) for dim in tensor.shape.dim)
    return f"{value.name}: {helper.tensor_dtype_to_np_dtype(tensor.elem_type)} ({shape}), {value.doc_string}."
