"""A recorder writes an ONNX operator for each PyTorch call on a graph's inputs, while the call runs.

Every task's export is recorded so. The recorder knows only the calls that those use. A size that Python reads
becomes a constant, and only the first axis may vary where a tensor is reshaped.
`torch.onnx.export` would round Python's numbers to float32, and take seconds.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, wrap_torch_function

from backthrough.tasks.shared.graph import DOUBLE, FLOAT, INT64, Graph, no_graph
from backthrough.tasks.shared.operators import layer_outputs, tree_ensemble

_TYPES = {torch.float32: FLOAT, torch.float64: DOUBLE, torch.int64: INT64}
_UNARY = {name: name.title() for name in ("abs", "sign", "log", "sqrt", "sin", "asinh", "relu", "round")}
_UNARY |= {"__invert__": "Not", "exp": "Exp"}
_BINARY = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "remainder": "Mod", "matmul": "MatMul"}
_BINARY |= {"maximum": "Max", "clamp_min": "Max", "minimum": "Min", "clamp_max": "Min"}
_BINARY["__floordiv__"] = "Div"  # ONNX rounds towards zero, so this is for counts.
_TESTS = {"lt": "Less", "gt": "Greater", "ge": "GreaterOrEqual", "eq": "Equal"}
_TESTS |= {"__and__": "And", "__or__": "Or"}
_REDUCTIONS = {"mean": "ReduceMean", "amin": "ReduceMin", "amax": "ReduceMax", "sum": "ReduceSum"}

N = TypeVar("N", bound=nn.Module)


def recordable(network: N) -> N:
    """Copy a network, so that its layer `recurrent` is recorded as one call. That call gives no state."""
    network = deepcopy(network)
    layer: Any = network.recurrent
    plain = layer.forward

    @wrap_torch_function(lambda x, *_: (x,))
    def every_output(x: Tensor, layer: nn.Module, lengths: Tensor | None) -> Any:
        return plain(x, None, lengths)[0]

    layer.forward = lambda x, state, lengths: (every_output(x, layer, lengths), None)
    return network


class Recorder(TorchFunctionMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        # Holding a tensor keeps its id from being used again.
        self._names: dict[int, tuple[Tensor, str]] = {}

    def adopt(self, example: Tensor, name: str) -> Tensor:
        """Let `example` stand for the graph's value `name`."""
        self._names[id(example)] = example, name
        return example

    def input(self, name: str, example: Any, axes: Sequence[str], meaning: str) -> Tensor:
        """Declare an input like the array `example`, whose first `axes` may have any size."""
        x = torch.from_numpy(example)
        return self.adopt(x, self.graph.input(name, _TYPES[x.dtype], [*axes, *x.shape[len(axes) :]], meaning))

    def output(self, name: str, x: Tensor, axes: Sequence[str], meaning: str) -> None:
        self.graph.output(name, self.name(x, torch.float64), [*axes, *x.shape[len(axes) :]], meaning)

    def name(self, value: Any, dtype: torch.dtype | None = None) -> Any:
        """Give the graph's name for a recorded tensor, and anything else as a constant."""
        if id(value) not in self._names:
            return torch.as_tensor(value, dtype=dtype)
        name = self._names[id(value)][1]
        return name if dtype is None or dtype == value.dtype else self.graph.Cast(name, to=_TYPES[dtype])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kwargs = func(*args, **kwargs or {}), kwargs or {}
        given = [item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg])]
        # A call such as `add_` changes its first argument, which then stands for the new value.
        in_place = func.__name__.endswith("_") and not func.__name__.endswith("__")
        new = isinstance(result, Tensor) and (in_place or "out" in kwargs or id(result) not in self._names)
        if new and any(id(x) in self._names for x in given):
            call = func.__name__[:-1] if in_place else func.__name__
            self.adopt(result, str(self._record(call, result, *args, **kwargs)))
        return result

    def _record(self, call: str, result: Tensor, x: Any, *args: Any, **options: Any) -> Any:
        g, name, kind = self.graph, self.name, result.dtype
        if call in _UNARY:
            return getattr(g, _UNARY[call])(name(x, kind))
        if call in _BINARY:
            return getattr(g, _BINARY[call])(name(x, kind), name(args[0], kind))
        if call in _TESTS:
            flags = getattr(g, _TESTS[call])(
                *(name(each, torch.result_type(x, *args)) for each in (x, *args))
            )
            return flags if kind == torch.bool else g.Cast(flags, to=_TYPES[kind])
        if call in _REDUCTIONS:
            keep = int(options.get("keepdim", False))
            return getattr(g, _REDUCTIONS[call])(name(x, kind), args, keepdims=keep)
        if call == "where":  # The method has its condition second, and the function first.
            condition, *ways = (x, *args) if x.dtype == torch.bool else (args[0], x, args[1])
            return g.Where(name(condition), *(name(way, kind) for way in ways))
        rules: dict[str, Callable[..., Any]] = {
            "log1p": lambda: g.Log(g.Add(name(x), name(1, kind))),
            "isnan": lambda: g.Not(g.Equal(name(x), name(x))),
            "isfinite": lambda: g.Less(g.Abs(name(x)), name(np.inf, x.dtype)),
            "softmax": lambda axis: g.Softmax(name(x), axis=axis),
            "cumsum": lambda axis: g.CumSum(name(x, kind), axis),
            "arange": lambda: g.Range(0, name(x), 1),
            "ones_like": lambda: g.Expand(name(1, kind), g.Shape(name(x))),
            "cat": lambda axis: g.Concat(*(name(part, kind) for part in x), axis=axis),
            "stack": lambda axis: g.Concat(*(g.Unsqueeze(name(part, kind), [axis]) for part in x), axis=axis),
            "pad": lambda sizes: self._pad(x, sizes, options["value"] or 0),
            "view_as": lambda other: g.Reshape(name(x), g.Shape(name(other))),
            "index_select": lambda axis, index: g.Gather(name(x), name(index), axis=axis),
            "embedding": lambda table: g.Gather(table, name(x)),
            "gather": lambda axis, index: g.GatherElements(name(x), name(index), axis=axis),
            "scatter_add": lambda axis, *rest: g.ScatterElements(
                *map(name, (x, *rest)), axis=axis, reduction="add"
            ),
            "transpose": lambda a, b: g.Transpose(
                name(x), perm=[{a: b, b: a}.get(i, i) for i in range(x.dim())]
            ),
            "expand": lambda *sizes: g.Expand(name(x), np.maximum(sizes, 1)),
            "__getitem__": lambda index: self._index(x, index if isinstance(index, tuple) else (index,)),
            "linear": lambda weight, bias=None: self._linear(x, weight, bias),
            "addmm": lambda rows, weight: g.Gemm(name(rows), weight.T, x, transB=1),
            "conv1d": lambda weight: g.Conv(
                name(x), weight, dilations=[options["dilation"]], pads=[options["padding"]] * 2
            ),
            "every_output": lambda layer, ends: layer_outputs(
                g, name(x), layer, None if ends is None else name(ends)
            ),
            "whole_layer": lambda layer: g.Gather(layer_outputs(g, name(x), layer), -1, axis=1),
            "tree_outputs": lambda trees: self._reshape(self._trees(x, trees), result.shape),
        }
        rules |= dict.fromkeys(("flatten", "unflatten"), lambda *_: self._reshape(name(x), result.shape))
        rules |= dict.fromkeys(("float", "double", "long", "to", "contiguous"), lambda *_: name(x, kind))
        if call not in rules:
            raise no_graph(f"This model's call of {call}")
        return rules[call](*args)

    def _reshape(self, value: str, shape: Sequence[int]) -> Any:
        return self.graph.Reshape(value, [-1, *shape[1:]])

    def _index(self, x: Tensor, index: tuple[Any, ...]) -> Any:
        """Record slices, new axes, and a number or a tensor of numbers."""
        g, value, axis = self.graph, self.name(x), 0
        for part in index:
            if part is ...:
                axis += x.dim() - sum(each is not None for each in index)
            elif part is None:
                value = g.Unsqueeze(value, [axis])
            elif not isinstance(part, slice):
                value = g.Gather(value, self.name(part), axis=axis)
                axis += np.ndim(part) - 1
            elif part != slice(None):
                stop = 2**62 if part.stop is None else part.stop
                value = g.Slice(value, [part.start or 0], [stop], [axis], [part.step or 1])
            axis += 1
        return value

    def _pad(self, x: Tensor, sizes: Sequence[int], value: float) -> Any:
        """PyTorch lists both ends of each axis from the last, and ONNX all the beginnings and then all the ends."""
        ends = np.pad(sizes, (0, 2 * x.dim() - len(sizes))).reshape(-1, 2)[::-1].T
        return self.graph.Pad(self.name(x), ends.ravel(), self.name(value, x.dtype))

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        product = self.graph.MatMul(self.name(x), weight.T)
        return product if bias is None else self.graph.Add(product, bias)

    def _trees(self, x: Tensor, trees: Any) -> Any:
        cases = self.graph.Reshape(self.name(x), [-1, x.shape[-1]])
        return self.graph.Cast(tree_ensemble(self.graph, cases, trees), to=DOUBLE)
