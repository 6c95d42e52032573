"""A check states what the kernels assume of the data, such as that an index is in range.

The kernels count the failures in one more output. If there is any, their results are dropped and the plain loop runs,
which gives PyTorch's own result or error.
"""

import math
from collections import defaultdict

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from backthrough.engine.ir.graph import Node, Unsupported
from backthrough.engine.ir.nest import Nest
from backthrough.engine.ir.operations import Pointwise


class FailedCheck(Unsupported):
    """The kernels cannot serve this call's data. They may serve the next."""


def require(holds: Tensor, reason: str) -> None:
    """Assume that a mask is true throughout. `reason` completes "The step …" where it is not."""
    if has_torch_function((holds,)):
        handle_torch_function(require, (holds,), holds, reason)
    elif not holds.all():
        raise FailedCheck(reason)


class Checks:
    def __init__(self) -> None:
        self.found: list[tuple[str, Node]] = []

    def add(self, holds: Node, reason: str) -> None:
        self.found.append((reason, holds))

    def output(self) -> tuple[Node, list[str]]:
        """Return a node with a column for each reason, which is negative where a check has failed, and the reasons."""
        columns: defaultdict[str, int] = defaultdict(lambda: len(columns))
        terms = [
            (holds - 1, Nest.of(columns[reason], [(holds.width, 0)]))
            for reason, holds in dict.fromkeys(self.found)
        ]
        return Pointwise.DETACH(terms[0][0].graph.scatter(len(columns), terms)), list(columns)


def raise_failures(counts: Tensor, reasons: list[str]) -> None:
    """`counts` are the values of `Checks.output`, for any number of rows."""
    if counts.numel() and float(counts.detach().min()) < 0:
        failed = (counts < 0).view(math.prod(counts.shape[:-1]), -1)
        # Once a check has failed, later steps may fail others, so the earliest is the cause.
        raise FailedCheck(reasons[int(failed.nonzero()[0, 1])])
