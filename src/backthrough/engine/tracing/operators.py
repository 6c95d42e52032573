"""This file says what the recorder must know of an ATen operator before it lets a call through."""

from functools import cache
from typing import Any, NamedTuple

import torch

from backthrough.engine import torch_private
from backthrough.engine.ir.graph import Unsupported

aten = torch.ops.aten

# Each of these makes a tensor of one value, and reads no more of any other than its shape.
_FILLS: dict[str, float] = {
    f"{prefix}{kind}{suffix}": value
    for kind, value in (("zeros", 0), ("ones", 1), ("empty", 0), ("empty_strided", 0))
    for prefix, suffix in (("", ""), ("new_", ""), ("", "_like"))
}
_FILLS_WITH_LAST_ARGUMENT = ("full", "full_like", "new_full", "scalar_tensor")

# Each of these draws as the operator beside it does in place.
_NOISE = {
    **dict.fromkeys(("rand", "rand_like", "uniform_"), aten.uniform_.default),
    **dict.fromkeys(("randn", "randn_like", "normal_"), aten.normal_.default),
    **dict.fromkeys(("bernoulli", "bernoulli_"), aten.bernoulli_.float),
    # These two have tensors of parameters, and reach the recorder only as `spellings` writes them.
    "normal": aten.normal_.default,
    "multinomial": aten.exponential_.default,
    "exponential_": aten.exponential_.default,
}

_BATCH_NORM = aten.native_batch_norm.default
_SPLITS = ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind")


class Operator(NamedTuple):
    name: str
    in_place: bool
    is_view: bool
    is_split: bool  # Its results are views that do not overlap.
    reads_values: bool  # What it returns to Python, if only as a shape, can depend on its arguments' values.
    is_fill: bool
    fill_value: float | None
    noise: Any


def without_updates(func: Any, args: Any) -> tuple[Any, Any]:
    """Tell batch normalisation in evaluation, which changes no buffer, from that in training."""
    if func is _BATCH_NORM and not args[5]:
        return aten._native_batch_norm_legit_no_training.default, (*args[:5], *args[6:])
    return func, args


@cache
def operator(func: Any) -> Operator:
    name = func.overloadpacket.__name__
    if torch.Tag.nondeterministic_seeded in func.tags and name not in _NOISE:
        raise Unsupported(f"draws random numbers with {name}")
    if name == "native_batch_norm":  # It updates its buffers without saying so.
        raise Unsupported("uses batch normalisation in training")
    if func.namespace != "aten":
        raise Unsupported(f"calls {func}, which is not one of PyTorch's own operators")
    in_place = torch_private.mutates(func)
    if in_place and (not name.endswith("_") or name.startswith("_") or torch.Tag.inplace_view in func.tags):
        raise Unsupported(f"writes into a tensor with {name}")
    return Operator(
        name.removesuffix("_"),
        in_place,
        func.is_view or name in (*_SPLITS, "_unsafe_view"),
        name in _SPLITS,
        torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags,
        name in _FILLS or name in _FILLS_WITH_LAST_ARGUMENT,
        _FILLS.get(name),
        _NOISE.get(name),
    )
