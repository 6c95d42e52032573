"""Turn one recorded call into nodes of the graph."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from backthrough.engine.ir.graph import Node, Unsupported
from backthrough.engine.ir.operations import Pointwise
from backthrough.engine.precision import NARROW
from backthrough.engine.tracing import contractions, integers
from backthrough.engine.tracing.calls import (
    Call,
    Ref,
    replaced,
)
from backthrough.engine.tracing.contractions import EQUATIONS, WITH_BIAS, Labelled
from backthrough.engine.tracing.formulas import FORMULAS, MASK_FORMULAS, compared_in_narrow_type, rounded_to
from backthrough.engine.tracing.integers import INTEGER_FORMULAS, INTEGER_REDUCTIONS, INTEGERS
from backthrough.engine.tracing.moves import MOVES
from backthrough.engine.tracing.operands import Operands
from backthrough.engine.tracing.reductions import MASK_REDUCTIONS, REDUCTIONS
from backthrough.engine.tracing.views import AcrossBatch, Batch, View, joined, pointwise

_TABLES = {torch.bool: (MASK_FORMULAS, MASK_REDUCTIONS)}
_TABLES |= dict.fromkeys(INTEGERS, (INTEGER_FORMULAS, INTEGER_REDUCTIONS))
_ORDERS = ("eq", "ne", "lt", "le", "gt", "ge")
_PRODUCTS = {"einsum", "convolution", *EQUATIONS, *WITH_BIAS}
_VIEWS = {"view", "_unsafe_view", "t", "transpose", "expand", "unsqueeze"}


def _narrow_comparison(call: Call) -> Callable[..., Node] | None:
    """Return the formula for a comparison that first rounds a number, or None if the usual one serves."""
    x, other = call.args
    if not isinstance(other, Ref):
        rounded = float(torch.tensor(float(other), device="cpu", dtype=torch.float32).to(x.dtype))
        return None if rounded == other else partial(compared_in_narrow_type, call.name, rounded=rounded)
    types = {x.dtype, other.dtype}
    if call.name in ("eq", "ne") and len(types) > 1 and torch.bool not in types:
        raise Unsupported("tests a narrow float and a tensor of another type for equality")
    return None


class Translator(Operands):
    def apply(self, call: Call) -> View | list[View]:
        """Lower a call, with the checks that its integers need."""
        self.unchecked.clear()
        made = self.translate(call)
        if not integers.needs_exact(call):
            return made
        if call.results[0].dtype is not torch.bool:
            integers.refuse_inexact(call, self.bound)
            if call.name in integers.SUMS and call.reads[0].dtype is not torch.bool:
                self.check_size(integers.size_of_sums(self.views[call.reads[0]].flat()))
            elif isinstance(made, View) and integers.can_grow(call):
                self.unchecked.append(made.node)
                made = made.map(Pointwise.DETACH)
        self.check_integers()
        return made

    def translate(self, call: Call) -> View | list[View]:
        name, args, (_, whole, dtype, _) = call.name, call.args, call.results[0]
        if dtype not in self.types:
            raise Unsupported(f"leaves {str(self.dtype).removeprefix('torch.')} in {name}")
        if call.op is torch.ops.aten.view.dtype:
            raise Unsupported("reads the bits of one type as another")
        if name == "nan_to_num":  # Its default bounds are those of its type.
            x, nan, high, low = [*args, None, None, None][:4]
            largest = torch.finfo(dtype).max if dtype.is_floating_point else 1
            args = [x, nan or 0, largest if high is None else high, -largest if low is None else low]
        masks = dtype is torch.bool
        formulas, reductions = _TABLES.get(dtype, (FORMULAS, REDUCTIONS))
        if masks and name == "constant_pad_nd":
            args = [*args[:2], *map(bool, args[2:])]
        formula = formulas.get(name)
        if name in _ORDERS and any(ref.dtype in NARROW for ref in call.reads):
            formula = _narrow_comparison(call) or formula
        if formula:
            batch = self.broadcast_batch(call.reads, len(whole))
            operands = replaced([*args], Ref, lambda ref: self.aligned(ref, whole, batch))
            for place, narrower in self.roundings(call):
                operands[place] = self.rounded(operands[place], narrower)
            return pointwise(partial(formula, **call.kwargs), *operands)
        if rule := MOVES.get(name) or reductions.get(name):
            return rule(
                self.views.get(args[0]) or self.view(args[0]),
                *replaced(args[1:], Ref, self.view),
                **call.kwargs,
            )
        if name == "expand":
            return self.stretched(args[0], whole, self.broadcast_batch(call.reads, len(whole)))
        if name in ("cat", "stack"):
            return self.join(name, *args)
        if (name == "einsum" or name in EQUATIONS) and dtype in self.floats:
            return self.contract(EQUATIONS.get(name) or args[0], call.reads, whole)
        if name in WITH_BIAS and dtype in self.floats:
            return self.biased(EQUATIONS[WITH_BIAS[name]], whole, *args, **call.kwargs)
        does = "makes a mask with" if masks else "makes integers with" if dtype in INTEGERS else "calls"
        raise Unsupported(f"{does} {name}, which the compiler does not support")

    def roundings(self, call: Call) -> list[tuple[int, torch.dtype]]:
        """List the arguments that PyTorch rounds to a narrower float than the program's, each with that type."""
        types = [getattr(arg, "dtype", None) for arg in call.args]
        found: list[tuple[int, torch.dtype]] = []
        if call.name in integers.CASTS:
            place, (result,) = int(call.name == "copy"), call.results
            source = types[place]
            # Autocast casts the factors of a product for speed alone.
            if source and source not in (result.dtype, torch.bool) and not self.is_only_multiplied(result):
                found = [(place, source), (place, result.dtype)]
        elif call.name in _ORDERS and INTEGERS.intersection(types):
            # An integer is compared in the type of the float beside it, so 10⁹ + 1 equals 1e9.
            if isinstance(call.args[1], float):
                found = [(place, torch.get_default_dtype()) for place in (0, 1)]
            elif types[0] and types[1]:
                found = [(0, types[1]), (1, types[0])]
        return [(k, to) for k, to in found if to.is_floating_point and to.itemsize < self.dtype.itemsize]

    def rounded(self, operand: View | float, dtype: torch.dtype) -> View | float:
        if isinstance(operand, View):
            return operand.map(partial(rounded_to, dtype, self.dtype))
        return float(torch.tensor(operand, dtype=dtype, device="cpu"))

    def is_only_multiplied(self, ref: Ref) -> bool:
        readers = [call for call in self.recording.calls if ref in call.reads]
        return (
            ref.dtype in NARROW
            and ref not in self.recording.results
            and bool(readers)
            and all(
                call.name in _PRODUCTS or (call.name in _VIEWS and self.is_only_multiplied(call.results[0]))
                for call in readers
            )
        )

    def join(self, name: str, refs: Sequence[Ref], dim: int = 0) -> View:
        refs = [ref for ref in refs if math.prod(ref.shape)]
        leader, batch = self.leader(refs)
        if name == "cat" and batch and batch.axis == dim % len(leader.shape):
            raise AcrossBatch
        parts = [self.stretched(ref, ref.shape, batch) for ref in refs]
        if name == "stack":
            parts = [part.unsqueeze(dim % (len(part.shape) + 1)) for part in parts]
        return joined(parts, dim)

    def biased(
        self, equation: str, whole: Sequence[int], bias: Ref, *factors: Ref, beta: Any = 1, alpha: Any = 1
    ) -> View:
        product = self.contract(equation, factors, whole).map(lambda y: y * alpha)
        if not beta:
            return product
        batch = product.batch
        if bias in self.views and not batch:
            raise AcrossBatch
        return product.map(lambda y, b: y + b * beta, self.aligned(bias, whole, batch))

    def contract(self, equation: str, refs: Sequence[Ref], whole: Sequence[int]) -> View:
        labels, result = contractions.parse(equation, [len(ref.shape) for ref in refs])
        leader, batch = self.leader(refs)
        operands = sorted(zip(refs, labels, strict=True), key=lambda operand: operand[0] != leader)
        label = operands[0][1][batch.axis] if batch else "?"
        if batch and (label not in result or any(own.count(label) > 1 for own in labels)):
            raise AcrossBatch

        def labelled(ref: Ref, own: str) -> Labelled:
            if batch and label in own:
                return Labelled(
                    self.view(ref, Batch(own.index(label), batch.inner), whole[result.index(label)]), own
                )
            return Labelled(self.view(ref), own)

        total = labelled(*operands[0])
        for k, (ref, own) in enumerate(operands[1:], 2):
            kept, packed = result + "".join(later for _, later in operands[k:]), None
            if not ref.varies and label not in own:
                stored, order = self.as_stored(ref, own)
                packed = contractions.by_weight(
                    total, order, stored.shape, kept, partial(self.weight, stored)
                )
                self.sources[ref] |= self.sources[stored]
            total = packed or contractions.by_terms([total, labelled(ref, own)], kept)
        if len(operands) == 1:
            total = contractions.by_terms([total], result)
        return replace(total.arranged(result), batch=batch and Batch(result.index(label), batch.inner))

    def as_stored(self, ref: Ref, labels: str) -> tuple[Ref, str]:
        """Look through the transpose of a matrix, as the kernels pack a weight from either order."""
        maker = self.makers.get(ref)
        if (
            maker
            and len(labels) == 2
            and not maker.detached
            and (maker.name == "t" or (maker.name, maker.args[-1]) == ("permute", [1, 0]))
        ):
            return maker.args[0], labels[::-1]
        return ref, labels
