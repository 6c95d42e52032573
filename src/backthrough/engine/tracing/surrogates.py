"""Record both halves of a custom `autograd.Function`, such as a spike with a surrogate gradient.

Its backward half must multiply the gradient, element by element, by a slope. Run on a gradient of ones it gives that
slope, and the function becomes `WithSlope(value, x, slope)`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.ir.operations import WithSlope
from backthrough.engine.tracing.calls import FILL, NOISE, Call, Ref, replaced
from backthrough.engine.tracing.recorder import Recorder, is_custom_result

# An argument is a multiple of the gradient (g), another function of it (?), zero (0) or free of it (c). These calls
# give a multiple of the gradient again.
_LINEAR = {
    **dict.fromkeys(("clone", "alias", "detach", "neg", "_to_copy"), ("g",)),
    **dict.fromkeys(("add", "sub"), ("gg",)),
    **dict.fromkeys(("masked_fill", "index_put"), ("gc0",)),
    "mul": ("gc", "cg"),
    "div": ("gc",),
    "where": ("cgg", "cg0", "c0g"),
}


def record_surrogates(
    recorder: Recorder, lookout: AbstractContextManager[Any], results: list[Ref]
) -> list[Ref]:
    """Give each custom function's result its slopes, in every call that reads it, and return the new results."""
    known = [tensor for at, tensor in recorder.kept.items() if at in recorder.refs and tensor.requires_grad]
    outputs = list(filter(is_custom_result, {id(tensor): tensor for tensor in recorder.made}.values()))
    by_edge = {get_gradient_edge(t)[:2]: t for t in known if t.grad_fn or id(t) in recorder.read_only}
    forward, renamed = len(recorder.calls), {}
    for output in outputs:
        value = recorder.find(output)
        detached = recorder.add("detach", torch.detach, [value], recorder.new_ref(*value[1:]))
        # A slope that reads the result is recorded again from the result with its slope, for second derivatives.
        for _ in range(2):
            start = len(recorder.calls)
            renamed[value] = recorder.refs[id(output)] = _with_slopes(
                recorder, lookout, output, detached, by_edge
            )
            if not any(value in call.reads for call in recorder.calls[start:]):
                break

    def rename(refs: Any) -> Any:
        return replaced(refs, Ref, lambda ref: renamed.get(ref, ref))

    calls = recorder.calls
    for k, call in enumerate(calls[:forward]):
        if not call.detached:
            calls[k] = call._replace(
                args=rename(call.args), kwargs=rename(call.kwargs), reads=rename(call.reads)
            )
    makers = {ref: k for k, call in enumerate(calls) for ref in call.results}
    needs = {k: [makers[ref] for ref in call.reads if ref in makers] for k, call in enumerate(calls)}
    recorder.calls = [calls[k] for k in TopologicalSorter(needs).static_order()]
    return list(rename(results))


class _Context:
    """This stands for a function's `ctx`, with the very tensors that were saved in place of autograd's copies."""

    def __init__(self, node: Any, recorder: Recorder) -> None:
        recorder.unpacked.clear()
        copies, originals = node.saved_tensors, iter(recorder.unpacked)
        self.node, self.saved_tensors = (
            node,
            tuple(copy if copy is None else next(originals) for copy in copies),
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.node, name)


def _with_slopes(
    recorder: Recorder,
    lookout: AbstractContextManager[Any],
    output: Tensor,
    value: Ref,
    by_edge: dict[Any, Tensor],
) -> Ref:
    node: Any = output.grad_fn
    refusal = Unsupported(
        f"calls a custom autograd.Function whose {node.name()} is not a product with a slope"
    )
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    if output.output_nr or not all(edge in by_edge for edge in edges):
        raise refusal
    context, start = _Context(node, recorder), len(recorder.calls)
    with recorder, lookout:
        ones = torch.ones_like(output)
        gradient = recorder.find(ones)
        returned = type(node).apply(context, ones)
    if any(call.name == NOISE for call in recorder.calls[start:]):
        # The slope is found in the forward pass, where the draw would take the place of the step's own.
        raise Unsupported(f"calls a custom autograd.Function whose {node.name()} draws random numbers")
    proportional = _proportional(gradient, recorder.calls[start:])
    gradients = returned if isinstance(returned, tuple) else (returned,)
    wanted = [each for each, needed in zip(gradients, node.needs_input_grad, strict=False) if needed]
    for edge, each in zip(edges, wanted, strict=True):
        if each is not None:
            x, slope = recorder.find(by_edge[edge]), recorder.find(each)
            if slope not in proportional or x.shape != value.shape:
                raise refusal
            result = recorder.new_ref(value.shape, value.dtype, max(value.varies, x.varies, slope.varies))
            value = recorder.add("with_slope", WithSlope.apply, [value, x, slope], result)
    return value


def _proportional(gradient: Ref, calls: Sequence[Call]) -> set[Ref]:
    """Find the values that are, element by element, the gradient times something that does not depend on it."""
    scaled, dependent = {gradient}, {gradient}
    zeros = {call.results[0] for call in calls if call.name in (FILL, "tensor") and call.args[-1] == 0}

    def letter(arg: Any) -> str:
        refs = {each for each in (arg if isinstance(arg, list) else [arg]) if isinstance(each, Ref)}
        if refs & dependent:
            return "g" if refs <= scaled else "?"
        return "0" if arg == 0 or refs & zeros else "c"

    for call in calls:
        if dependent.isdisjoint(call.reads):
            continue
        pattern = "".join(map(letter, call.args))
        dependent.update(call.results)
        plain = call.kwargs.get("rounding_mode") is None and call.results[0].dtype is gradient.dtype
        if plain and call.results[0].shape == gradient.shape and pattern in _LINEAR.get(call.name, ()):
            scaled.add(call.results[0])
    return scaled
