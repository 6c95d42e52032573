"""Write a stream as an ONNX file: the frame and the states in, and the output and the new states out."""

from collections.abc import Callable, Sequence
from typing import Any, assert_never

import numpy as np

from backthrough.engine.cpu.live import Floats
from backthrough.engine.ir.graph import Node, Unsupported, pieces
from backthrough.engine.ir.nest import Nest
from backthrough.engine.ir.operations import Const, Gather, Largest, Pointwise, Product, Row, Scatter, Unit
from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.streaming.checking import Sample
from backthrough.streaming.compiling import Compiled

try:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper
except ImportError as error:
    raise InputError(
        f"Exporting to ONNX needs onnx and onnxruntime. Run: {how_to_install('export')}"
    ) from error

_OPSET, _FORMAT = 18, 8
_OPERATORS = {
    getattr(Pointwise, name.upper()): name
    for name in ("Add", "Sub", "Mul", "Div", "Neg", "Round", "Sqrt", "Tanh", "Exp", "Log", "Pow")
} | {Pointwise.SIN: "Sin", Pointwise.COS: "Cos", Pointwise.ATAN: "Atan", Pointwise.ERF: "Erf"}


def _log1p(g: "_Writer", x: str) -> str:
    """The ratio undoes the rounding of u = 1 + x."""
    u = g("Add", x, 1.0)
    exact = g("Or", g("Equal", u, 1.0), g("Equal", u, np.inf))
    return g("Where", exact, x, g("Mul", g("Log", u), g("Div", x, g("Sub", u, 1.0))))


def _expm1(g: "_Writer", x: str) -> str:
    """Near zero, eˣ − 1 = tanh(x / 2) (eˣ + 1) loses no digits."""
    power = g("Exp", x)
    near = g("Mul", g("Tanh", g("Mul", x, 0.5)), g("Add", power, 1.0))
    return g("Where", g("Less", g("Abs", x), 1.0), near, g("Sub", power, 1.0))


def _mask(operator: str) -> Callable[..., str]:
    return lambda g, a, b: g("Cast", g(operator, a, b), to=TensorProto.FLOAT)


_FORMULAS: dict[Pointwise, Callable[..., str]] = {
    Pointwise.DETACH: lambda g, x: x,
    Pointwise.WITH_SLOPE: lambda g, value, x, slope: value,
    Pointwise.LESS: _mask("Less"),
    Pointwise.AT_MOST: _mask("LessOrEqual"),
    Pointwise.EQUAL: _mask("Equal"),
    Pointwise.SELECT: lambda g, mask, a, b: g("Where", g("Equal", mask, 0.0), b, a),
    # ONNX Runtime's own sigmoid has no relative accuracy in its tail.
    Pointwise.SIGMOID: lambda g, x: g("Reciprocal", g("Add", g("Exp", g("Neg", x)), 1.0)),
    Pointwise.LOG1P: _log1p,
    Pointwise.EXPM1: _expm1,
}


def onnx_file(step: Compiled, samples: Sequence[Sample], notes: Sequence[str]) -> bytes:
    """Return the file only once ONNX Runtime has reproduced PyTorch with it."""
    content = _Writer(step).file(notes)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]

    def run(x: Floats) -> Floats:
        states, ys = [np.zeros((step.streams, n), np.float32) for n in step.program.signature.states], []
        for frame in x:
            y, *states = session.run(
                None, dict(zip(names, [frame.reshape(step.frame), *states], strict=True))
            )
            ys.append(y.reshape(step.streams, -1))
        return np.stack(ys)

    for sample in samples:
        if fault := sample.fault(run):
            raise InputError(f"Nothing was written: ONNX Runtime differs from PyTorch {fault}.")
    return content


class _Writer:
    """Every node becomes a value (streams, width)."""

    def __init__(self, step: Compiled) -> None:
        self.step, self.nodes, self.constants = step, list[Any](), dict[Any, Any]()
        self.values: dict[Node, str] = {}
        self.varying: set[Node] = set()

    def __call__(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Add a node. An input that is no name becomes a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = output or f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64)
        key = array.dtype, array.shape, array.tobytes()
        made = numpy_helper.from_array(array, f"constant_{len(self.constants)}")
        return str(self.constants.setdefault(key, made).name)

    def file(self, notes: Sequence[str]) -> bytes:
        step, program = self.step, self.step.program
        batch = "streams" if step.batched else 1
        frame, output = (
            [batch, *shape[1:]] if step.batched else shape for shape in (step.frame, step.output)
        )
        for node in dict.fromkeys([*program.inputs, *program.nodes]):
            self.values[node] = self._value(node)
            if isinstance(node.op, Row) or not self.varying.isdisjoint(node.args):
                self.varying.add(node)
        shape = [-1 if size == "streams" else size for size in output]
        self("Reshape", self._whole(program.outputs[0]), shape, output="output")
        inputs, outputs = [("frame", frame)], [("output", output)]
        for k, node in enumerate(program.new_states):
            inputs.append((f"state{k}", [batch, node.width]))
            outputs.append((self("Identity", self._whole(node), output=f"new_state{k}"), [batch, node.width]))
        taken, given = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, list(shape)) for name, shape in side]
            for side in (inputs, outputs)
        )
        graph = helper.make_graph(self.nodes, "stream", taken, given, list(self.constants.values()))
        about = " ".join(["This takes one step. The states start as zeros.", *notes])
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=_FORMAT, producer_name="backthrough", doc_string=about
        )
        return bytes(model.SerializeToString())

    def _whole(self, node: Node) -> str:
        """Give a value a row for each stream, which one that is made of constants lacks."""
        if node in self.varying:
            return self.values[node]
        rows = self("Shape", self.values[self.step.program.inputs[0]], end=1)
        return self("Expand", self.values[node], self("Concat", rows, [node.width], axis=0))

    def _value(self, node: Node) -> str:
        args, weights = [self.values[arg] for arg in node.args], self.step.weights
        match node.op:
            case Row(name):
                return self("Reshape", "frame", [-1, node.width]) if name == "input0" else name
            case Unit(block):
                return self._constant(weights[block.weight])
            case Const(value):
                return self._constant(np.full((1, node.width), value))
            case Product(matrices, biases):
                total: list[Any] = [weights[bias.weight] for bias in biases]
                for arg, block in zip(node.args, matrices, strict=True):
                    total = [self("Gemm", self._whole(arg), weights[block.weight], *total)]
                return str(total[0])
            case Gather(nest):
                if nest.is_run:
                    return self("Slice", args[0], [nest.offset], [nest.offset + nest.size], [1])
                return self("Gather", args[0], nest.columns(), axis=1)
            case Scatter(nests):
                if pieces(node) != [(0, node)]:
                    return self("Concat", *map(self._whole, node.args), axis=1)
                return self("ReduceSum", self._grouped(node, nests), [2], keepdims=0)
            case Largest(nest):
                # ONNX Runtime's maximum passes over NaN.
                terms = self._grouped(node, [nest])
                nans = self("ReduceSum", self("Where", self("IsNaN", terms), terms, 0.0), [2], keepdims=0)
                return self("Add", self("ReduceMax", terms, [2], keepdims=0), nans)
            case Pointwise() if node.op in _OPERATORS:
                return self(_OPERATORS[node.op], *args)
            case Pointwise() if node.op in _FORMULAS:
                return _FORMULAS[node.op](self, *args)
            case Pointwise():
                raise Unsupported(f"computes {node.op!r}, for which there is no ONNX yet")
            case _:
                assert_never(node.op)

    def _grouped(self, node: Node, nests: Sequence[Nest]) -> str:
        """Gather the terms of each column, as (streams, width, terms). Zeros fill up a column that has fewer."""
        targets = np.concatenate([nest.columns() for nest in nests])
        order, counts = np.argsort(targets, kind="stable"), np.bincount(targets, minlength=node.width)
        table = np.full((node.width, counts.max()), len(targets))
        table[np.arange(counts.max()) < counts[:, None]] = order
        terms = self("Concat", *map(self._whole, node.args), axis=1)
        return self("Gather", self("Pad", terms, [0, 0, 0, 1]), table, axis=1)
