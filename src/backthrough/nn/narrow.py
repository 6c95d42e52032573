"""A drop-in layer in bfloat16 or float16, or under autocast, computes in float32 and returns PyTorch's types."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from backthrough.engine.precision import autocast_type, without_autocast, without_kept_casts


def run_widened(
    run: Callable[[Any, Any, list[Tensor]], Any],
    layer: nn.RNNBase,
    given: Any,
    state: Any,
    weights: list[Tensor],
) -> Any:
    """`run(input, state, weights)` is the layer in float32. It returns (output, state), or None."""
    with without_autocast():
        results = run(_cast(given, torch.float32), _cast(state, torch.float32), [w.float() for w in weights])
    if results is None:
        return None
    if not autocast_type():
        return _cast(results, weights[0].dtype)
    packed, states = isinstance(given, PackedSequence), state if isinstance(state, tuple | list) else [state]
    kinds = (
        weights[0].dtype,
        (given.data if packed else given).dtype,
        *(s.dtype for s in states if s is not None),
    )
    output, *last = _autocast_types(layer.mode, bool(layer.proj_size), packed, autocast_type(), *kinds)
    ended = tuple(map(_cast, results[1], last)) if layer.mode == "LSTM" else _cast(results[1], *last)
    return _cast(results[0], output), ended


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor | PackedSequence):
        return value.to(dtype)
    return value and tuple(_cast(each, dtype) for each in value)


@cache
def _autocast_types(
    mode: str, projects: bool, packed: bool, _: Any, *kinds: torch.dtype
) -> list[torch.dtype]:
    """Ask a tiny layer of PyTorch's, as the types depend on which of its operators serve this processor."""
    weights, inputs, *states = kinds
    with torch.random.fork_rng(devices=[]), torch.no_grad(), without_kept_casts(), torch.device("cpu"):
        kind = getattr(nn, mode.partition("_")[0])
        layer = kind(2, 2, dtype=weights, **{"proj_size": 1} if projects else {})
        x = torch.zeros(2, 1, 2, dtype=inputs)
        first = [
            torch.zeros(1, 1, 1 if projects and not k else 2, dtype=each) for k, each in enumerate(states)
        ]
        state = None if not first else tuple(first) if mode == "LSTM" else first[0]
        output, last = layer(pack_sequence([x[:, 0]]) if packed else x, state)
    return [each.dtype for each in (output.data, *(last if mode == "LSTM" else [last]))]
