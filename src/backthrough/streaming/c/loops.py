"""The loops of a sweep, and the column that each nest names within them."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from operator import mul

from backthrough.engine.ir.nest import Nest


class Loops:
    """The loops are nested so that every column is a sum of multiples, which a compiler can vectorise.

    Nests that have no such loops in common get a single loop, and divide its counter.
    """

    def __init__(self, width: int, nests: Iterable[Nest]) -> None:
        cuts = {cut for nest in nests for cut in accumulate((axis.size for axis in nest.axes[::-1]), mul)}
        pairs = list(pairwise(sorted(cuts | {1, width})))
        self.shape = [outer // inner for inner, outer in reversed(pairs)]
        if any(outer % inner for inner, outer in pairs):
            self.shape = [width]
        self.counters = ["i"] if len(self.shape) == 1 else [f"i{k}" for k in range(len(self.shape))]

    def column(self, nest: Nest, start: int = 0) -> str:
        terms: Iterable[tuple[str, int]]
        if (strides := nest.strides_for(self.shape)) is not None:
            terms = zip(self.counters, strides, strict=True)
        else:
            inners = accumulate((axis.size for axis in nest.axes[::-1]), mul, initial=1)
            terms = [
                (f"(i / {n} % {size})", stride)
                for (size, stride), n in zip(nest.axes[::-1], inners, strict=False)
            ]
        parts = [str(start + nest.offset)] * bool(start + nest.offset)
        parts += [name if stride == 1 else f"{stride} * {name}" for name, stride in terms if stride]
        return " + ".join(parts).replace("+ -", "- ") or "0"

    def around(self, body: Sequence[str]) -> list[str]:
        heads = [
            f"for (long {i} = 0; {i} < {size}; {i}++)"
            for i, size in zip(self.counters, self.shape, strict=True)
        ]
        *outer, inner = [f"{'    ' * depth}{head} " for depth, head in enumerate(heads)] or [""]
        indent = "    " * len(outer)
        if len(body) == 1 and heads:
            return [*map(str.rstrip, outer), inner + body[0]]
        return [*map(str.rstrip, outer), inner + "{", *(f"{indent}    {line}" for line in body), indent + "}"]
