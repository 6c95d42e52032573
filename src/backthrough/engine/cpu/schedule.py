"""Cut a step into alternating product and pointwise stages, and give each value that crosses them a place.

Values live in *spaces*. The caller's tensors are spaces. So are the kernel's own records: a record holds one
row's values side by side, each padded to whole vectors.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, assert_never

from backthrough.engine.ir.derive import Derivative, WeightGradient
from backthrough.engine.ir.graph import Node, Program, Value, columns, needed
from backthrough.engine.ir.operations import Const, Pointwise, Product, Row, Spread, Total, Unit

TAPE = "tape"  # what the forward step saves
DELTAS = "deltas"  # a few steps' gate gradients, waiting for one product into the weight gradients
SCRATCH = "scratch"
BEFORE, AFTER = "before", "after"  # the states; the driver swaps the two after each step

LINE = 16  # floats in a cache line


class Place(NamedTuple):
    space: str
    column: int


class Record:
    def __init__(self, lanes: int, nodes: Iterable[Node] = ()) -> None:
        self.lanes, self.size = lanes, 0
        self.columns = [self.add(node.width) for node in nodes]

    def add(self, width: int) -> int:
        column = self.size
        self.size += round_up(width, self.lanes)
        return column

    @property
    def stride(self) -> int:
        """A row takes whole cache lines. Rows a multiple of 512 bytes apart would compete for a few cache sets."""
        stride = round_up(self.size, LINE)
        return stride + LINE if stride and stride % (8 * LINE) == 0 else stride


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass
class Sweep:
    """A sweep is one loop over rows and columns. It computes `nodes`, reading any others from their places."""

    nodes: list[Node] = field(default_factory=list)
    stores: list[tuple[Node, Place]] = field(default_factory=list)
    sums: list[Node] = field(default_factory=list)  # added up over all rows and steps


class Slot(NamedTuple):
    """A slot ties some columns of a state in the caller's tensor to their first column in the record."""

    state: int
    start: int
    width: int
    column: int


@dataclass
class Schedule:
    stages: list[Node | Sweep]  # a node here is a product or a total
    origins: dict[Node, Place]  # values that are there when the step begins
    homes: dict[Node, Place]  # values that a stage leaves in a record for a later one
    waiting: dict[Node, Place]  # the factors of the matrices' gradients that are not on the tape
    records: dict[str, Record]
    slots: list[Slot]
    d_weights: Sequence[WeightGradient]

    def place(self, node: Node) -> Place:
        return self.homes.get(node) or self.origins[node]


def schedule_forward(program: Program, saved: Sequence[Node], lanes: int) -> Schedule:
    tape = Record(lanes, saved)
    stores = [(node, Place(TAPE, column)) for node, column in zip(saved, tape.columns, strict=True)]
    stores += _stores("output", program.outputs)
    return _schedule(program.states, program.new_states, stores, {}, {TAPE: tape}, (), lanes)


def schedule_backward(derivative: Derivative, lanes: int, *, inputs: bool, weights: bool) -> Schedule:
    d_weights = derivative.d_weights if weights else ()
    factors = [node for each in d_weights if each.operand for node in (each.delta, each.operand)]
    waiting = [node for node in dict.fromkeys(factors) if node not in derivative.saved]
    tape, deltas = Record(lanes, derivative.saved), Record(lanes, waiting)
    given = {node: Place(TAPE, column) for node, column in zip(derivative.saved, tape.columns, strict=True)}
    stores = [(node, Place(DELTAS, column)) for node, column in zip(waiting, deltas.columns, strict=True)]
    stores += _stores("d_input", derivative.d_inputs if inputs else ())
    records = {TAPE: tape, DELTAS: deltas}
    return _schedule(derivative.d_new_states, derivative.d_states, stores, given, records, d_weights, lanes)


def _stores(name: str, values: Sequence[Value]) -> list[tuple[Node, Place]]:
    return [(node, Place(f"{name}{k}", at)) for k, value in enumerate(values) for at, node in columns(value)]


def _mixes_columns(node: Node) -> bool:
    match node.op:
        case Product() | Total() | Spread():
            return True
        case Row() | Unit() | Const() | Pointwise():
            return False
        case _:
            assert_never(node.op)


def _schedule(
    states: Sequence[Value],
    successors: Sequence[Value],
    stores: list[tuple[Node, Place]],
    given: Mapping[Node, Place],
    records: dict[str, Record],
    d_weights: Sequence[WeightGradient],
    lanes: int,
) -> Schedule:
    state, scratch = Record(lanes), Record(lanes)
    records = records | {BEFORE: state, AFTER: state, SCRATCH: scratch}
    origins, slots = dict(given), []
    for k, (old, new) in enumerate(zip(states, successors, strict=True)):
        for (start, node), successor in zip(columns(old), new, strict=True):
            slots.append(Slot(k, start, node.width, state.add(node.width)))
            origins[node] = Place(BEFORE, slots[-1].column)
            stores.append((successor, Place(AFTER, slots[-1].column)))
    sums = list(dict.fromkeys(each.delta for each in d_weights if not each.operand))
    nodes = needed([node for node, _ in stores] + sums, origins)
    origins |= {
        n: Place(n.op.tensor, n.op.start) for n in nodes if isinstance(n.op, Row) and n not in origins
    }

    # A node that mixes columns needs its argument finished in all of them, so it starts a new level.
    levels: dict[Node, int] = {}
    crossing = []
    for node in nodes:
        args = () if node in origins else node.args
        waits = bool(args) and _mixes_columns(node)
        levels[node] = max((levels[arg] for arg in args), default=0) + waits
        if waits:
            crossing += [arg for arg in args if arg not in origins or origins[arg].space not in records]
            crossing += [] if isinstance(node.op, Spread) else [node]
        else:
            crossing += [a for a in args if levels[a] < levels[node] and a.args and a not in origins]

    homes: dict[Node, Place] = {}
    for node in dict.fromkeys(crossing):
        # Where a value is stored anyway, it is read from there.
        home = next((place for stored, place in stores if stored is node and place.space in records), None)
        if home is None:
            home = Place(SCRATCH, scratch.add(node.width))
            stores.append((node, home))
        homes[node] = home

    whole = [node for node in nodes if isinstance(node.op, Product | Total) and node not in origins]
    sweeps: defaultdict[tuple[int, int], Sweep] = defaultdict(Sweep)
    for node in nodes:
        if node.args and node not in origins and node not in whole:
            sweeps[levels[node], node.width].nodes.append(node)
    for node, place in stores:
        if node not in whole or place != homes[node]:
            sweeps[levels[node], node.width].stores.append((node, place))
    for node in sums:
        sweeps[levels[node], node.width].sums.append(node)

    stages: list[Node | Sweep] = []
    for level in range(max(levels.values()) + 1):
        stages += [node for node in whole if levels[node] == level]
        stages += [sweep for (at, _), sweep in sweeps.items() if at == level]
    waiting = {node: place for node, place in stores if place.space == DELTAS}
    return Schedule(stages, origins, homes, waiting, records, slots, d_weights)
