"""Hand a loop the steps that Python must take, and between them take whole runs of steps on the kernels."""

import gc
from collections.abc import Hashable, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from backthrough.engine import torch_private
from backthrough.engine.backend import why_not_fused
from backthrough.engine.watching import watcher
from backthrough.loops.capture import LONGEST_OPENING, Capture
from backthrough.loops.records import Memory, Record, as_python, running
from backthrough.loops.sequences import Sequence, as_written, described
from backthrough.loops.symbolic.numbers import SHORTEST_RUN
from backthrough.loops.symbolic.stops import ForTheseSizes, ForThisData, NotYet, Refusal
from backthrough.loops.syntax.rewriting import Site

_MOST_MISSES = 4  # After this many tries in a row that take no step, the rest of the loop is left to Python.


def loop(site: Site, source: Any, step: FunctionType | None) -> Any:
    """Return what the `for` statement is to iterate over."""
    records = running.journal.records
    record = records.get(site) or records.setdefault(site, Record())
    running.loops += 1
    if (sequence := described(source)) is None:
        return _watched(source, record, type(source).__name__) if record.is_innermost is None else source
    items = None
    if (length := len(sequence)) > SHORTEST_RUN:
        items = _items(site, sequence, length, step, record)
    elif not all(isinstance(each, (list, tuple)) for each in sequence.sources()):
        record.verdict = "Python: the loop is too short to gain."
    items = items or as_written(source)
    return _watched(items, record) if record.is_innermost is None else items


def _items(
    site: Site, sequence: Sequence, length: int, step: FunctionType | None, record: Record
) -> Iterator[Any] | None:
    if step is None:
        record.verdict = f"Python: the loop {site.obstacle}."
        return None
    situation, sizes = _situation(step, sequence, length)
    # A checkpoint runs the loop twice, and the second time must save the same tensors whatever came between.
    fresh = torch_private.MISSING or torch_private.saved_tensors_are_hooked() or watcher() is not None
    memory = Memory(record.proven) if fresh else record.memory(situation)
    if verdict := memory.refusal(sizes):
        record.verdict = verdict
    elif cause := why_not_fused([]) or _mode_in_the_way():
        record.verdict, running.journal.may_gain = f"Python: {cause}.", True
    else:
        return _steps(Capture(site, step, sequence, memory), record, sizes)
    return None


def _watched(items: Iterable[Any], record: Record, kind: str = "") -> Iterator[Any]:
    """Learn whether the steps lead to other loops. A long loop over an unknown `kind` of thing is reported."""
    before, count = running.loops, 0
    for count, item in enumerate(items, 1):
        if kind and count == SHORTEST_RUN + 1:
            record.verdict = f"Python: the loop iterates over `{kind}`. Use a range, a tensor or a list."
        yield item
    record.is_innermost = running.loops == before if count else None


def _steps(capture: Capture, record: Record, sizes: Hashable) -> Iterator[Any]:
    sequence, memory, journal = capture.sequence, capture.memory, running.journal
    gained, journal.may_gain = journal.may_gain, True
    at, compiled, misses, earlier = 0, 0, 0, record.verdict
    fills_a_cache = torch_private.cached_weights() is not None
    by_python = memory.opening or int(fills_a_cache)
    refusal: Refusal = ForTheseSizes("is too short to gain")
    while misses < _MOST_MISSES:
        for _ in range(by_python):
            if not sequence.has(at):
                break
            try:
                yield sequence.at(at)
            except GeneratorExit:
                # The loop has been left. If that was soon, the next call will wait and see.
                if at < SHORTEST_RUN:
                    memory.opening = max(memory.opening, SHORTEST_RUN)
                raise
            at += 1
        if not sequence.has(at) or len(sequence) - at <= SHORTEST_RUN:
            break
        # A checkpoint's second run may end within the kernels, and is then as the first was.
        record.verdict = record.verdict if compiled else earlier
        try:
            taken, by_python = capture.run_from(at)
        except NotYet as stop:
            refusal, by_python, misses = _without_frames(stop), stop.steps, misses + 1
            record.verdict = record.verdict if compiled else as_python(refusal)  # The loop may end here.
            continue
        except Refusal as stop:
            refusal = _without_frames(stop)
            break
        if not compiled:
            memory.opening, memory.has_compiled = at if at <= LONGEST_OPENING else 0, True
        at, compiled, misses = at + taken, compiled + taken, 0
        record.verdict = f"Compiled, {compiled} of {len(sequence)} steps. {capture.kernels}"
    if not compiled:
        record.verdict = as_python(refusal)
        short = isinstance(refusal, NotYet) and misses < _MOST_MISSES
        if not isinstance(refusal, ForThisData):
            journal.may_gain = gained
            memory.remember(record.verdict, sizes if short or isinstance(refusal, ForTheseSizes) else None)
    elif len(sequence) - at > SHORTEST_RUN:
        record.verdict += f" From step {at}, {as_python(refusal)}"
    if sequence.has(at):
        yield from sequence.rest(at)


def _without_frames(refusal: Refusal) -> Refusal:
    """A traceback would keep the step's tensors alive."""
    refusal.__cause__ = refusal.__context__ = None
    return refusal.with_traceback(None)


def _mode_in_the_way() -> str | None:
    if torch_private.dispatch_modes() or torch_private.function_modes():
        return "a mode is active that must see each call"
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return "autocast is on"
    return "anomaly detection is on" if torch.is_anomaly_enabled() else None


def _situation(step: FunctionType, sequence: Sequence, length: int) -> tuple[Hashable, Hashable]:
    """Sum up the loop's variables, without and with their sizes. A summary only decides whether to try."""
    kinds: list[Any] = [torch.is_grad_enabled()]
    sizes: list[Hashable] = [length]
    for value in gc.get_referents(*step.__closure__ or ()) + sequence.sources():
        if (kind := type(value)) is Tensor:
            kinds += value.dtype, value.is_cpu
            sizes.append(value.shape)
        else:
            kinds += kind, value if kind is bool else issubclass(kind, nn.Module) and value.training
    return tuple(kinds), tuple(sizes)
