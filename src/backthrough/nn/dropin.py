"""`torch.nn`'s recurrent layers on the fused kernels. Whatever those do not serve goes to PyTorch's own code."""

import copy
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.nn.utils.rnn import PackedSequence

from backthrough import cells
from backthrough.engine import precision
from backthrough.engine.autograd import outside_dynamo
from backthrough.engine.backend import are_plain, why_not_fused
from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.places import warn
from backthrough.engine.plans import Plan, Survey, refusal, survey, warn_of_loop
from backthrough.engine.precision import NARROW, autocast_type, without_autocast
from backthrough.engine.reference import unroll
from backthrough.engine.torch_private import (
    outside_transforms,
    recurrent_weight_names,
    recurrent_weights,
    unobserved,
)
from backthrough.engine.trial.sequences import Arguments
from backthrough.nn.brief import is_brief, run_briefly
from backthrough.nn.narrow import run_widened
from backthrough.nn.stack import Sequences, run_stack
from backthrough.nn.stepping import Results, Use, filled_states, find_plan, prove, run_plan, take_step

TORCH_NAMES = {
    "from_x.weight": "weight_ih",
    "from_h.weight": "weight_hh",
    "from_x.bias": "bias_ih",
    "from_h.bias": "bias_hh",
    "project.weight": "weight_hr",
}


def blank_cell(mode: str, input_size: int, hidden_size: int, bias: bool, proj_size: int) -> cells.Cell:
    """The cell that a `torch.nn` layer of this mode computes, on the meta device: it draws no random numbers."""
    with torch.device("meta"), unobserved():  # vmap and the recorder would refuse to draw even there.
        if mode == "LSTM":
            return cells.LSTM(input_size, hidden_size, bias=bias, proj_size=proj_size)
        if mode == "GRU":
            return cells.GRU(input_size, hidden_size, bias=bias)
        return cells.RNN(input_size, hidden_size, bias=bias, nonlinearity=mode.removeprefix("RNN_").lower())


def torch_name(name: str, layer: nn.RNNBase, index: int) -> str:
    """What `layer` calls a weight of its cell number `index`."""
    depth, reverse = divmod(index, 2 if layer.bidirectional else 1)
    return f"{TORCH_NAMES[name]}_l{depth}{'_reverse' if reverse else ''}"


class _Standard(NamedTuple):
    """Layers of one shape share a cell with no weights of its own, and its plan."""

    cell: cells.Cell
    found: Survey
    plan: Plan
    places: list[int]  # The cell's tensors stand here in PyTorch's order.


@cache
def _standard(resets: bool, dtype: torch.dtype, *shape: Any) -> _Standard:
    with torch.inference_mode(False), outside_transforms():
        cell = blank_cell(*shape).to(dtype).to_empty(device="cpu")
    found = survey(cell)
    with without_autocast():
        plan = find_plan(cell, found, Use(resets=resets))
    assert isinstance(plan, Plan), plan
    names = {id(weight): name for name, weight in cell.named_parameters()}
    order = [name for name in TORCH_NAMES if name in names.values()]
    return _Standard(cell, found, plan, [order.index(names[id(weight)]) for weight in found.tensors])


@outside_dynamo
def _try_fused(layer: nn.RNNBase, given: Any, state: Any, resets: Tensor | None) -> tuple[Any, Any] | None:
    """None for a call that the kernels do not serve. That includes mistakes, so PyTorch's errors are raised."""
    data = given.data if isinstance(given, PackedSequence) else given
    if (
        not are_plain([data], precision.SERVED)
        or why_not_fused([data], func=True)
        or data.dim() not in (2, 3)
    ):
        return None
    mixed = autocast_type() and data.dtype is not torch.float64
    types, weights = {torch.float32, *NARROW} if mixed else (data.dtype,), recurrent_weights(layer)
    if (
        data.shape[-1] != layer.input_size
        or not data.numel()
        or not are_plain([*_states(layer, state), *weights], types)
    ):
        return None
    if mixed or data.dtype in NARROW:
        results: tuple[Any, Any] | None = run_widened(
            partial(_run_fused, layer, resets), layer, given, state, weights
        )
        return results
    return _run_fused(layer, resets, given, state, weights)


def _states(layer: nn.RNNBase, state: Any) -> Any:
    return () if state is None else state if layer.mode == "LSTM" else (state,)


def _run_fused(
    layer: nn.RNNBase, resets: Tensor | None, given: Any, state: Any, weights: Sequence[Tensor]
) -> tuple[Any, Any] | None:
    states, hidden = _states(layer, state), layer.hidden_size
    widths = [layer.proj_size or hidden, hidden] if layer.mode == "LSTM" else [hidden]
    sequences, directions = Sequences(given, layer.batch_first), 2 if layer.bidirectional else 1
    if state is not None:
        shapes = [sequences.state_shape(layer.num_layers * directions, width) for width in widths]
        if [each.shape for each in states] != shapes:
            return None
    layout, use = sequences.layout(), Use(resets=resets is not None)

    def run(index: int, inputs: list[Tensor], first: list[Tensor | None], reverse: bool) -> Results:
        shape = layer.mode, inputs[0].shape[-1], layer.hidden_size, layer.bias, layer.proj_size
        cell, found, plan, places = _standard(use.resets, weights[0].dtype, *shape)
        given = Arguments(inputs, (), first, [weights[index * len(places) + k] for k in places])
        directed = layout._replace(reverse=True) if reverse else layout
        prove(cell, use, plan, directed, given, found)
        results = run_plan(plan, directed, given)
        return results[:1], results[1:]

    try:
        return run_stack(layer, sequences, states or [None] * len(widths), sequences.resets(resets), run)
    except Unsupported as cause:
        refusal(layer, cause)
        return None


def _loop_with_resets(layer: nn.RNNBase, given: Any, state: Any, resets: Tensor) -> tuple[Any, Any]:
    """Run the layer's cells on the reference loop, as PyTorch's own code takes no resets."""
    sequences = Sequences(given, layer.batch_first)
    starts, weights = (
        sequences.resets(resets),
        dict(zip(recurrent_weight_names(layer), recurrent_weights(layer), strict=True)),
    )
    states: Sequence[Tensor | None] = [None] * (2 if layer.mode == "LSTM" else 1)
    layer.check_input(sequences.data, None)
    if state is not None:
        states = state if layer.mode == "LSTM" else [state]
        batched: Any = [sequences.state_in(each) for each in states if each is not None]
        x = sequences.data.transpose(0, 1) if layer.batch_first else sequences.data
        layer.check_forward_args(x, batched if layer.mode == "LSTM" else batched[0], None)

    def run(index: int, inputs: list[Tensor], first: list[Tensor | None], reverse: bool) -> Results:
        cell = blank_cell(layer.mode, inputs[0].shape[-1], layer.hidden_size, layer.bias, layer.proj_size)
        for name, _ in list(cell.named_parameters()):
            owner, _, attribute = name.partition(".")
            delattr(cell.get_submodule(owner), attribute)
            vars(cell.get_submodule(owner))[attribute] = weights[torch_name(name, layer, index)]
        given = filled_states(cell, inputs[0], first, sequences.batch)
        return unroll(partial(take_step, cell, None, False), inputs, given, reverse=reverse)

    warn_of_loop(layer)
    return run_stack(layer, sequences, states, starts, run)


class _Fused(nn.RNNBase):
    def forward(
        self, input: Any, hx: Tensor | Sequence[Tensor] | None = None, resets: Tensor | None = None
    ) -> Any:
        """`resets` has a flag for each step of the input. Where it is set, the state is cleared before that step."""
        if not torch.compiler.is_exporting():
            brief = resets is None and not torch.compiler.is_compiling() and is_brief(self, input, hx)
            if (
                done := run_briefly(self, input, hx, recurrent_weights(self))
                if brief
                else _try_fused(self, input, hx, resets)
            ):
                return done
        return super().forward(input, hx) if resets is None else _loop_with_resets(self, input, hx, resets)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """`torch.fx` gets one node for the layer, as it does for PyTorch's own."""
        given = args[0] if args else kwargs.get("input")
        given = given.data if isinstance(given, PackedSequence) else given
        if isinstance(given, Proxy):
            tracer: Any = given.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
        return super().__call__(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig":  # Quantisation sets this on every module, and then picks by exact class.
            warn(
                f"PyTorch's quantisation leaves a backthrough.nn.{self.mode.partition('_')[0]} as it is. To "
                "quantise it too, first call backthrough.accelerate(model, enabled=False)."
            )
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> nn.RNNBase:
        """TorchScript gets PyTorch's own layer, on the same weights."""
        plain = copy.copy(self)
        plain.__class__ = next(kind for kind in _REPLACEMENTS if isinstance(self, kind))
        return plain


class RNN(_Fused, nn.RNN):
    """`torch.nn.RNN`, with the same arguments, results and `state_dict`."""


class LSTM(_Fused, nn.LSTM):
    """`torch.nn.LSTM`, with the same arguments, results and `state_dict`."""


class GRU(_Fused, nn.GRU):
    """`torch.nn.GRU`, with the same arguments, results and `state_dict`."""


_REPLACEMENTS: dict[type[Any], type[_Fused]] = {nn.RNN: RNN, nn.LSTM: LSTM, nn.GRU: GRU}
_HELPERS = (
    "permute_hidden",
    "check_forward_args",
    "check_input",
    "check_hidden_size",
    "get_expected_hidden_size",
)


def fused_class(kind: type) -> type | None:
    """Find the fused layer that can take the place of PyTorch's, as this class or among its bases."""
    for theirs, ours in _REPLACEMENTS.items():
        if issubclass(kind, theirs) and not issubclass(kind, ours):
            # The kernels call none of the methods through which PyTorch's own `forward` works.
            same = all(getattr(kind, name) is getattr(theirs, name) for name in _HELPERS)
            return ours if same else None
    return None


def plain_class(kind: type) -> type:
    return next((theirs for theirs, ours in _REPLACEMENTS.items() if kind is ours), kind)


def explain_layer(layer: nn.RNNBase) -> str:
    """Say whether a call of a `torch.nn` layer would now run on the fused kernels and, if not, why."""
    if not isinstance(layer, _Fused):
        if fused_class(type_before_parametrizations(layer)):
            return "PyTorch's own code: backthrough.accelerate has not converted it."
        return "Its own code: this subclass changes how PyTorch's forward works, so it is left alone."
    if cause := why_not_fused([weight for weight in recurrent_weights(layer) if weight is not None]):
        return f"PyTorch's own code: {cause}."
    dtype = torch.promote_types(recurrent_weights(layer)[0].dtype, torch.float32)
    plan = _standard(
        False, dtype, layer.mode, layer.input_size, layer.hidden_size, layer.bias, layer.proj_size
    ).plan
    if plan.trial.failure:
        return plan.describe("PyTorch's own code")
    return f"{plan.kernels.describe()} A small call of a few steps goes to PyTorch's operators."
