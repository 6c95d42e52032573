"""Compare the kernels' results and gradients on a small case with those of the user's own step."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.tracing.calls import NOISE, Recording, without_dead
from backthrough.engine.trial.plain import InPrecision, Swapped, escaped, same_noise
from backthrough.engine.trial.ways import Race

TOLERANCE = 1e-4  # of each result's largest value
# A step that blows rounding errors up may miss by this many times the loop's own miss in float32.
_ROUNDING = 8
# A value within rounding of a kink or a threshold may fall on either side, but not in each attempt.
_ATTEMPTS = 3

Run = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]  # (rows, tensors) -> results


class Case(NamedTuple):
    """`plain` runs the user's step, which reads `originals`. Each of `fused` runs the kernels in another way."""

    rows: Sequence[Tensor]
    tensors: Sequence[Tensor]
    originals: Sequence[Tensor]
    plain: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    fused: Sequence[Run]
    compared: Run | None  # Its results are not zero at the elements that `fused` makes, unless that is all.


class Outcome(NamedTuple):
    fault: str
    lasting: bool  # It would be the same in another process, so it may be kept on disk.


def judge(case: Case, recording: Recording) -> Outcome:
    """Raises `Unsupported` if the user's step itself fails. The plain loop then raises the error that it deserves."""
    generator = torch.Generator().manual_seed(0)
    sample = _first_in_domain(case, recording, generator)
    for attempt in range(_ATTEMPTS):
        if attempt:
            rows = [_shaken(row, generator) for row in sample.rows]
            sample = _Sample(case, recording, rows, sample.tensors)
        try:
            if not (fault := sample.fault()):
                return Outcome("", lasting=sample.in_domain)
        except Unsupported:
            raise
        except Exception as error:  # The cause may pass, as a lack of memory or a device's error does.
            return Outcome(f"they do not build or run ({_told(error)})", lasting=False)
    return Outcome(
        f"{fault}. That is a fault of Backthrough, so please report it with the step", lasting=True
    )


def _first_in_domain(case: Case, recording: Recording, generator: torch.Generator) -> "_Sample":
    """Find values on which the step gives no NaN. Failing that, the call's own are compared where they give none."""
    rows = [_livened(row, generator) for row in case.rows]
    weights = list(zip(case.tensors, _may_change(recording), strict=True))
    tensors = [_livened(t, generator) if free and t.requires_grad else t for t, free in weights]
    own = _Sample(case, recording, case.rows, case.tensors)

    def candidates() -> Iterator[_Sample]:
        yield _Sample(case, recording, rows, tensors)
        yield own
        positive = [_positive(row, generator) for row in case.rows]
        yield _Sample(case, recording, positive, case.tensors)
        # Weights that spoil every result would let any kernel pass.
        yield _Sample(
            case, recording, positive, [_positive(t, generator) if free else t for t, free in weights]
        )

    return next((sample for sample in candidates() if sample.in_domain), own)


def _may_change(recording: Recording) -> list[bool]:
    """Say which tensors a trial may give other values.

    One that the step has read into Python is part of the program. A custom backward half gets round the copies.
    """
    calls = [c._replace(reads=c.reads[:1]) if c.name == "with_slope" else c for c in recording.calls]
    forward = {ref for call in without_dead(calls, recording.results) for ref in call.results}
    slopes = [call.reads[2] for call in recording.calls if call.name == "with_slope"]
    backward = {ref for call in without_dead(calls, slopes, forward) for ref in call.reads}
    return [not recording.reads_values and ref not in backward for ref in recording.tensors]


class _Sample:
    """A sample is one set of values for a case."""

    def __init__(
        self, case: Case, recording: Recording, rows: Sequence[Tensor], tensors: Sequence[Tensor]
    ) -> None:
        self.case, self.rows, self.tensors = case, rows, tensors
        self.same_noise = partial(same_noise, recording, rows[0].device)
        self.noise_type = next(
            (c.results[0].dtype for c in recording.calls if c.name == NOISE), torch.float32
        )
        # The loop's own error is the gap between these two. A step in float64 is allowed that of float32 too.
        doubles = any(row.dtype.to_real() is torch.float64 for row in rows)
        self.precisions = (torch.float32, None) if doubles else (None, torch.float64)
        self._converted: dict[torch.dtype | None, list[Tensor]] = {}
        # The step got round the copies of these tensors, which so lack gradients.
        self.unseen: set[int] = set()

    @cached_property
    def in_domain(self) -> bool:
        try:
            return not any(each.numel() and math.isnan(_size(each)) for each in self._expected)
        except Unsupported:
            return False

    def fault(self) -> str:
        try:
            return next(filter(None, (self._difference(self._trained(run)) for run in self.case.fused)), "")
        except Race:
            return "their results depend on the order in which threads work"

    def _difference(self, found: Sequence[Tensor]) -> str:
        expected = self._expected
        results = len(expected) - len(self.rows) - len(self.tensors)
        for k, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            if k - len(expected) + len(self.tensors) in self.unseen or not theirs.numel():
                continue
            # This settles nearly all, and quickly.
            if _size(ours - theirs) <= TOLERANCE * _size(theirs) < math.inf:
                continue
            if k >= results:  # A gradient that meets 0 · ∞ depends on the order of the chain rule.
                theirs = theirs.masked_fill(theirs.isinf(), torch.nan)
            scale = max(float(theirs.nan_to_num(0, 0, 0).abs().max()), 1e-2)
            if (miss := _gap(ours, theirs)) <= TOLERANCE * scale:
                continue
            rounded, exact = (self._in(dtype)[k] for dtype in self.precisions)
            truth = exact.masked_fill(theirs.isnan(), torch.nan)
            if not _gap(ours, truth) <= max(TOLERANCE * scale, _ROUNDING * _gap(rounded, truth, finite=True)):
                what = "a gradient" if k >= results else "an output"
                return f"{what} differs from the plain loop's by {miss / scale:.1e} of its largest value"
        return ""

    @cached_property
    def _expected(self) -> list[Tensor]:
        try:
            return self._trained(self._plain)
        except Exception as error:
            raise Unsupported(f"fails in a plain loop ({_told(error)})") from error

    def _in(self, dtype: torch.dtype | None) -> list[Tensor]:
        """Run the plain loop in this precision, or with None in its own."""
        if dtype and dtype not in self._converted:
            # Not every step runs in another precision. Such a step is allowed no rounding of its own.
            with suppress(Exception), InPrecision(dtype, self.noise_type):
                self._converted[dtype] = self._trained(self._plain, dtype)
        return self._converted.get(dtype, self._expected)

    def _plain(self, rows: Sequence[Tensor], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        with Swapped(self.case.originals, tensors):
            results = self.case.plain(rows)
        self.unseen = escaped(results, self.case.originals)
        return results

    @cached_property
    def _masks(self) -> Sequence[Tensor]:
        if self.case.compared is None:
            return []
        with torch.no_grad(), self.same_noise():
            return [each != 0 for each in self.case.compared(self.rows, self.tensors)]

    def _trained(self, run: Run, dtype: torch.dtype | None = None) -> list[Tensor]:
        """Return the results, and each argument's gradient for a loss in which no element can stand for another."""
        leaves = [_leaf(each, dtype) for each in (*self.rows, *self.tensors)]
        with self.same_noise():
            results = run(leaves[: len(self.rows)], leaves[len(self.rows) :])
            if self._masks:
                results = [torch.where(mask, y, 0) for mask, y in zip(self._masks, results, strict=True)]
            results = list(map(_real, results))
            # No finite loss uses a NaN, so none gets a gradient here.
            used = {k: y.masked_fill(y.isnan(), 0) for k, y in enumerate(results) if y.requires_grad}
            terms = [(y * _uneven(y, k)).sum() for k, y in used.items()]
            sources = [leaf for leaf in leaves if leaf.requires_grad] if terms else []
            found = (
                torch.autograd.grad(torch.stack(terms).sum(), sources, allow_unused=True) if sources else ()
            )
        gradients = dict(zip(map(id, sources), found, strict=True))
        nothing = torch.zeros((), device=self.rows[0].device)
        return [
            *(y.detach() if y.is_floating_point() else y.float() for y in results),
            *(nothing if (d := gradients.get(id(leaf))) is None else _real(d.to_dense()) for leaf in leaves),
        ]


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _leaf(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    copy = tensor.detach().clone() if tensor.is_inference() else tensor.detach()
    if tensor.is_complex():
        return copy.to(dtype.to_complex() if dtype else copy.dtype).requires_grad_(tensor.requires_grad)
    return (
        copy.to(dtype or copy.dtype).requires_grad_(tensor.requires_grad)
        if tensor.is_floating_point()
        else copy
    )


def _uneven(like: Tensor, phase: int) -> Tensor:
    return torch.arange(phase, phase + like.numel(), device=like.device).float().cos().view(like.shape)


def _size(tensor: Tensor) -> float:
    low, high = tensor.aminmax()
    return float(torch.maximum(-low, high))


def _gap(found: Tensor, expected: Tensor, finite: bool = False) -> float:
    """Find the largest miss. Equal infinities do not miss, and nothing is expected where `expected` is NaN."""
    misses = (found - expected.to(torch.promote_types(expected.dtype, torch.float32))).abs()
    if (largest := float(misses.max())) < torch.inf:
        return largest
    excused = ~misses.isfinite() if finite else expected.isnan() | (found == expected)
    return float(misses.masked_fill(excused, 0).max())


def _draw(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(like.shape, generator=generator, dtype=torch.float32, device="cpu").to(like.device)


def _changed(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    if not tensor.is_floating_point() or tensor.layout is not torch.strided:
        return tensor
    return change(tensor.detach()).to(tensor.dtype).requires_grad_(tensor.requires_grad)


def _livened(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """A tensor of one value, such as a zero state or a fresh gain, would hide faults. Half of it gains a little."""
    if not tensor.is_floating_point() or not tensor.numel() or not torch.equal(*tensor.detach().aminmax()):
        return tensor
    if tensor.numel() == 1:
        return _changed(tensor, lambda each: each + 0.1 * (each == 0))
    return _changed(
        tensor, lambda each: each + (_draw(each, generator) - 0.5).relu() / math.sqrt(_fan_in(tensor))
    )


def _positive(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return _changed(tensor, lambda each: (0.1 + 0.8 * _draw(each, generator)) / _fan_in(tensor))


def _fan_in(tensor: Tensor) -> int:
    return tensor.shape[-1] if isinstance(tensor, torch.nn.Parameter) and tensor.dim() > 1 else 1


def _shaken(tensor: Tensor, generator: torch.Generator) -> Tensor:
    def shake(each: Tensor) -> Tensor:
        share = max(1e-3, 4 * torch.finfo(each.dtype).eps)  # A narrow type would round a smaller change away.
        return each * (1 - share * _draw(each, generator))

    return _changed(tensor, shake)


def _told(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[-300:]}"
