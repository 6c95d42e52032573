"""A recorder writes an ONNX operator for each PyTorch call on a graph's inputs, while the call runs.

So the export has no second copy of the features, the head or the quantiles. It knows only the calls that those
use. The first axis of a recorded tensor is the batch, and all others keep the sizes that they had.
`torch.onnx.export` would round Python's numbers to float32, and take seconds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backthrough.tasks.shared.graph import DOUBLE, FLOAT, INT64, Graph, no_graph
from backthrough.tasks.shared.operators import last_output, tree_ensemble

_TYPES = {torch.float32: FLOAT, torch.float64: DOUBLE, torch.int64: INT64}
_UNARY = "abs", "sign", "log", "sqrt", "sin", "asinh", "relu", "round"
_BINARY = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "remainder": "Mod", "matmul": "MatMul"}
_BINARY |= {"maximum": "Max", "clamp_min": "Max", "minimum": "Min"}
_BINARY |= {"lt": "Less", "gt": "Greater", "ge": "GreaterOrEqual", "__and__": "And"}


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

    def name(self, value: Any, dtype: torch.dtype | None = None) -> Any:
        """Give the graph's name for a recorded tensor, and anything else as a constant."""
        if id(value) not in self._names:
            return torch.as_tensor(value, dtype=dtype)
        name = self._names[id(value)][1]
        return name if dtype is None or dtype == value.dtype else self.graph.Cast(name, to=_TYPES[dtype])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = [item for arg in args for item in (arg if isinstance(arg, list) else [arg])]
        # A call such as `add_` changes its first argument, which then stands for the new value.
        in_place = func.__name__.endswith("_") and not func.__name__.endswith("__")
        new = isinstance(result, Tensor) and (in_place or id(result) not in self._names)
        if new and any(id(x) in self._names for x in given):
            call = func.__name__[:-1] if in_place else func.__name__
            self.adopt(result, self._record(call, result, *args, **kwargs or {}))
        return result

    def _record(self, call: str, result: Tensor, x: Any, *args: Any, **options: Any) -> str:
        g, name = self.graph, self.name
        if call in _UNARY:
            return str(getattr(g, call.title())(name(x)))
        if call in _BINARY:
            dtype = torch.result_type(x, args[0])
            return str(getattr(g, _BINARY[call])(name(x, dtype), name(args[0], dtype)))
        keep = int(options.get("keepdim", False))
        rules: dict[str, Callable[..., Any]] = {
            "where": lambda condition, other: g.Where(name(condition), name(x), name(other, x.dtype)),
            "mean": lambda axis: g.ReduceMean(name(x), [axis], keepdims=keep),
            "amin": lambda axis: g.ReduceMin(name(x), [axis], keepdims=keep),
            "sum": lambda axis: g.ReduceSum(name(x), [axis], keepdims=keep),
            "cumsum": lambda axis: g.CumSum(name(x), axis),
            "cat": lambda axis: g.Concat(*(name(part, result.dtype) for part in x), axis=axis),
            "index_select": lambda axis, index: g.Gather(name(x), name(index), axis=axis),
            "transpose": lambda a, b: g.Transpose(
                name(x), perm=[{a: b, b: a}.get(i, i) for i in range(x.dim())]
            ),
            "expand": lambda *sizes: g.Expand(name(x), np.maximum(sizes, 1)),
            "__getitem__": lambda index: self._index(x, index),
            "linear": lambda weight, bias=None: self._linear(x, weight, bias),
            "whole_layer": lambda layer: last_output(g, name(x), layer),
            "tree_outputs": lambda trees: self._reshape(self._trees(x, trees), result.shape),
        }
        rules |= dict.fromkeys(("flatten", "unflatten"), lambda *_: self._reshape(name(x), result.shape))
        rules |= dict.fromkeys(("float", "double", "contiguous"), lambda: name(x, result.dtype))
        if call not in rules:
            raise no_graph(f"This model's call of {call}")
        return str(rules[call](*args))

    def _reshape(self, value: str, shape: Sequence[int]) -> Any:
        return self.graph.Reshape(value, [-1, *shape[1:]])

    def _index(self, x: Tensor, index: tuple[slice | None, ...]) -> Any:
        """Record slices and new axes."""
        g, value = self.graph, self.name(x)
        for axis, part in enumerate(index):
            if part is None:
                value = g.Unsqueeze(value, [axis])
            elif part != slice(None):
                stop = 2**62 if part.stop is None else part.stop
                value = g.Slice(value, [part.start or 0], [stop], [axis], [part.step or 1])
        return value

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        product = self.graph.MatMul(self.name(x), weight.T)
        return product if bias is None else self.graph.Add(product, bias)

    def _trees(self, x: Tensor, trees: Any) -> Any:
        cases = self.graph.Reshape(self.name(x), [-1, x.shape[2]])
        return self.graph.Cast(tree_ensemble(self.graph, cases, trees), to=DOUBLE)
