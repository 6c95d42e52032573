"""Pack the weights into a kernel's layout, and unpack their gradients from it."""

from collections.abc import Sequence
from contextlib import nullcontext

from backthrough.engine.cpu.codegen.builder import POINTER, Code, Number, Val
from backthrough.engine.cpu.codegen.copying import clear, copy, transpose
from backthrough.engine.cpu.codegen.products import Rows, panels
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.codegen.team import Share, Team, taken_by
from backthrough.engine.cpu.schedule import LINE, Schedule, round_up
from backthrough.engine.ir.graph import Node
from backthrough.engine.ir.operations import Block, Product, Unit

WORTH_A_THREAD = 1 << 15  # Copying so many floats pays for waking one.


class WeightLayout:
    """This layout says where each node's weights are packed, and where each gradient is summed."""

    def __init__(
        self, schedules: Sequence[Schedule], shapes: Sequence[tuple[int, int]], target: Target
    ) -> None:
        self.shapes, self.lanes = shapes, target.lanes
        self.d_weights = [each for schedule in schedules for each in schedule.d_weights]
        self.packed: dict[Node, int] = {}
        self.packed_size = 0
        # Panels are numbered through, and a team deals them out by number, so each stays in one thread's cache.
        self.first_panel: dict[Node, int] = {}
        count = 0
        for node in _readers_of_weights(schedules):
            self.first_panel[node], count = count, count + -(-node.width // target.panel)
            self.packed[node] = self.packed_size
            self.packed_size += self._size(node.width, _packed_rows(node))
        self.sums: dict[tuple[Node, Node | None], int] = {}  # by (delta, operand)
        self.sums_size = 0
        for delta, operand in dict.fromkeys((each.delta, each.operand) for each in self.d_weights):
            self.sums[delta, operand] = self.sums_size
            self.sums_size += self._size(delta.width, operand.width if operand else 1)

    def _size(self, width: int, rows: int) -> int:
        return round_up(round_up(width, self.lanes) * rows, LINE)

    def pack(self, code: Code, node: Node, weights: Val, packed: Val, share: Share) -> None:
        """Pack one node's weights. `weights` is the array of all weights' addresses."""
        start = packed + self.packed[node]
        if isinstance(node.op, Unit):
            with taken_by(share, self.first_panel[node]):
                copy(code, Rows(start, 0), self._stored(node.op.block, weights, 0), 1, node.width)
            return
        assert isinstance(node.op, Product)
        for column, width in panels(code, node.width, share, self.first_panel[node]):
            panel = round_up(width, code.lanes)
            at = start + column * _packed_rows(node)
            if node.op.biases:
                clear(code, at, panel)
                for bias in node.op.biases:
                    copy(code, Rows(at, 0), self._stored(bias, weights, column), 1, width, add=True)
                at += panel
            for operand, block in zip(node.args, node.op.matrices, strict=True):
                source = self._stored(block, weights, column)
                if block.transposed:
                    copy(code, Rows(at, panel), source, operand.width, width)
                else:
                    transpose(code, Rows(at, panel), source, width, operand.width)
                at += operand.width * panel

    def unpack_gradients(self, code: Code, sums: Val, gradients: Val, team: Team) -> None:
        """Add the sums to the tensors whose addresses are in the array `gradients`."""
        for block, delta, operand in self.d_weights:
            depth = operand.width if operand else 1
            # One block at a time, as two of them may be the same weights.
            with team.sharing() if depth * delta.width > WORTH_A_THREAD else nullcontext() as share:
                for column, width in panels(code, delta.width, share):
                    source = Rows(
                        sums + (self.sums[delta, operand] + column * depth), round_up(width, code.lanes)
                    )
                    move = copy if block.transposed else transpose
                    move(code, self._stored(block, gradients, column), source, depth, width, add=True)

    def _stored(self, block: Block, addresses: Val, output: Number) -> Rows:
        stride = self.shapes[block.weight][1]
        offset = block.row * stride + block.column + output * (1 if block.transposed else stride)
        return Rows(addresses.read(block.weight, POINTER) + offset, stride)


def _packed_rows(node: Node) -> int:
    return bool(node.op.biases) + sum(arg.width for arg in node.args) if isinstance(node.op, Product) else 1


def _readers_of_weights(schedules: Sequence[Schedule]) -> list[Node]:
    found: list[Node] = []
    for products, sweeps in (stage for schedule in schedules for stage in schedule.stages):
        found += products
        for sweep in sweeps:
            read = [*sweep.operands, *(arg for node in sweep.nodes for arg in node.args)]
            found += [node for node in read if isinstance(node.op, Unit)]
    return list(dict.fromkeys(found))
