"""Choose how many sequences a worker takes at once, and whether their steps are saved or computed again."""

from typing import NamedTuple

from backthrough.engine.cpu.schedule import Record
from backthrough.engine.ir.derive import Derivative, along_time, derive
from backthrough.engine.ir.graph import Program
from backthrough.engine.ir.operations import Product

_FIRST_CACHE, _SECOND_CACHE = 1 << 13, 1 << 17  # These many floats fit on any recent processor.
_LONG_RECORD = 512  # A shorter record streams to memory at little cost.
_SAVE_IN_MULTIPLICATIONS = 32  # Saving a float and fetching it again costs about this many.


class Tiling(NamedTuple):
    """The tape lies in the order of the tiles, so both passes must use the same tiling."""

    rows: int
    segment: int  # The backward pass computes this many steps again at a time. With 0, every step is saved.
    tape_width: int


def choose_tiling(program: Program, lanes: int) -> tuple[Tiling, Derivative]:
    derivative = along_time(program, derive(program))
    saved, state = Record(lanes, derivative.saved).stride, Record(lanes, program.states).stride
    products = [node for node in program.nodes if isinstance(node.op, Product)]
    multiplications = sum(node.width * arg.width for node in products for arg in node.args)
    streamed = sum(program.signature.inputs + program.output_widths)
    rows = min(24, max(1, _FIRST_CACHE // (2 * state + saved)))
    if saved < max(_LONG_RECORD, 2 * streamed) or multiplications > _SAVE_IN_MULTIPLICATIONS * saved:
        # Small weights leave room in the first cache for a small tile. Large ones are fetched once for many rows.
        return Tiling(
            rows if not products else 24 if multiplications <= _FIRST_CACHE else 48, 0, saved
        ), derivative
    derivative = along_time(program, derive(program, thrifty=False))
    rows = max(rows, 4) if products else rows
    segment = _SECOND_CACHE // (rows * Record(lanes, derivative.saved).stride)
    return Tiling(rows, min(32, max(8, segment)), state), derivative
