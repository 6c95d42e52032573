"""Choose how a step's work is cut up: among tiles and threads, and between saving and computing again.

Every choice follows from sizes alone, so that results repeat. Those that change the code depend only on the widths.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from backthrough.engine.cpu.schedule import Record
from backthrough.engine.ir.derive import Derivative, along_time, derive
from backthrough.engine.ir.graph import Node, Program
from backthrough.engine.ir.hoisting import with_input_products
from backthrough.engine.ir.operations import Product
from backthrough.engine.layout import Layout

THREADS_WORK = 1 << 17  # A stage is shared among as many threads as get so many multiplications each.

_FIRST_CACHE, _SECOND_CACHE = 1 << 13, 1 << 17  # These many floats fit on any recent processor.
_LONG_RECORD = 512  # A shorter record streams to memory at little cost.
_SAVE_IN_MULTIPLICATIONS = 32  # Saving a float and fetching it again costs about this many.


class Tiling(NamedTuple):
    """The tape lies in the order of the tiles, so both passes must use the same tiling."""

    rows: int
    tape_width: int
    segment: int = (
        0  # The backward pass computes this many steps again at a time. With 0, every step is saved.
    )
    hoisted: Sequence[Node] = ()
    recurrent: int = 0  # A step makes this many multiplications that cannot be hoisted.
    shared: bool = False  # The code lets one worker share its stages with a team.

    @property
    def alternates(self) -> bool:
        """Say whether the weights overflow the first cache, so that every other step should read them backwards."""
        return self.recurrent > _FIRST_CACHE

    def shares_columns(self, layout: Layout, threads: int) -> bool:
        """Say whether threads should split the weights among them, and not the batch.

        Splitting the batch makes each thread fetch all weights at every step, and keep a sum of all gradients.
        That pays only where each has many sequences and many steps.
        """
        few = layout.batch < 16 * threads or layout.rows < 256 * threads
        return self.shared and few and self.recurrent >= THREADS_WORK


def multiplications(nodes: Iterable[Node]) -> int:
    return sum(node.width * arg.width for node in nodes if isinstance(node.op, Product) for arg in node.args)


def choose_tiling(program: Program, lanes: int) -> tuple[Tiling, Program, Derivative]:
    """Return the tiling, the program as it is to be run, and its derivative."""
    derivative, total = along_time(program, derive(program)), multiplications(program.nodes)
    saved, state = Record(lanes, derivative.saved).stride, Record(lanes, program.states).stride
    streamed = sum(program.signature.inputs + program.output_widths)
    rows = min(24, max(1, _FIRST_CACHE // (2 * state + saved or 1)))
    if saved >= max(_LONG_RECORD, 2 * streamed) and total <= _SAVE_IN_MULTIPLICATIONS * saved:
        derivative, rows = (
            along_time(program, derive(program, thrifty=False)),
            max(rows, 4) if total else rows,
        )
        segment = _SECOND_CACHE // (rows * Record(lanes, derivative.saved).stride)
        return Tiling(rows, state, min(32, max(8, segment))), program, derivative
    if total <= 2 * _FIRST_CACHE:
        # Small weights leave room in the first cache for a small tile. Large ones are fetched once for many rows.
        rows = rows if not total else 24 if total <= _FIRST_CACHE else 48
        return Tiling(rows, saved, recurrent=total), program, derivative
    apart, hoisted = with_input_products(program)
    if multiplications(hoisted) <= max(_FIRST_CACHE, total // 8):
        return Tiling(48, saved, recurrent=total, shared=True), program, derivative
    derivative = along_time(apart, derive(apart))
    saved, recurrent = Record(lanes, derivative.saved).stride, total - multiplications(hoisted)
    return Tiling(48, saved, hoisted=hoisted, recurrent=recurrent, shared=True), apart, derivative
