"""Run recorded calls in PyTorch, before the loop or after it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.precision import without_autocast
from backthrough.engine.tracing.calls import Call, Ref, replaced, tensors_in
from backthrough.engine.tracing.samples import is_mapped


def run_for_all_steps(
    calls: Sequence[Call], known: dict[Ref, Tensor], series: dict[Ref, Tensor], wanted: Sequence[Ref]
) -> dict[Ref, Tensor]:
    """Each of `series`, and each result, has time as its first axis."""

    def one_step(*given: Tensor) -> list[Tensor]:
        values = known | dict(zip(series, given, strict=True))
        run(calls, values)
        return [values[ref] for ref in wanted]

    try:
        made = torch.vmap(one_step)(*series.values())
    except RuntimeError:  # Some operators cannot be mapped. A true error is raised again below.
        frames = map(one_step, *(each.unbind() for each in series.values()))
        made = [torch.stack(each) for each in zip(*frames, strict=True)]
    return dict(zip(wanted, made, strict=True))


def run(calls: Sequence[Call], known: dict[Ref, Tensor]) -> None:
    with without_autocast():  # Its casts are among the calls.
        for call in calls:
            made = tensors_in(_result(call, *replaced((call.args, call.kwargs), Ref, known.__getitem__)))
            known.update(zip(call.results, map(torch.detach, made) if call.detached else made, strict=True))


def _result(call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
    if call.name in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
        return args[0].reshape(args[1])  # The strides may differ from those of the recording.
    if call.name == "view_as_real":
        return call.op(args[0].resolve_conj())  # A recording does not say which tensors are lazy conjugates.
    if not call.in_place:
        return call.op(*args, **kwargs)
    # One step's tensor has no room for all steps' values, nor one sample's for those of all that vmap maps.
    if call.reads[0].varies < call.results[0].varies or any(map(is_mapped, tensors_in(args[1:]))):
        return getattr(torch.ops.aten, call.name)(*args, **kwargs).to(args[0].dtype)
    return call.op(args[0].clone(), *args[1:], **kwargs)
