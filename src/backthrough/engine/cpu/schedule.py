"""Cut a step into alternating product and pointwise stages, and give each value that crosses them a place.

Values live in *spaces*. The caller's tensors are spaces. So are the kernel's own records: a record holds one
row's values side by side, each padded to whole vectors.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple, assert_never

from backthrough.engine.ir.derive import Derivative, WeightGradient
from backthrough.engine.ir.graph import Node, Program, needed
from backthrough.engine.ir.nest import Nest
from backthrough.engine.ir.operations import Const, Gather, Largest, Pointwise, Product, Row, Scatter, Unit

TAPE = "tape"  # what the forward step saves
DELTAS = "deltas"  # a few steps' gate gradients, waiting for one product into the weight gradients
AHEAD = "ahead"  # the products of a few steps' inputs, made together before those steps
SCRATCH = "scratch"
SUMMED = "d_constant"  # A store to one of these tensors adds to it.
BEFORE, AFTER = "before", "after"  # the states; the driver swaps the two after each step

LINE = 16  # floats in a cache line


class Place(NamedTuple):
    space: str
    column: int

    @property
    def adds(self) -> bool:
        return self.space.startswith(SUMMED)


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


class Deposit(NamedTuple):
    """The columns of `source` are combined into those of `target` that the nest names."""

    source: Node
    nest: Nest
    target: Node


@dataclass
class Sweep:
    """One loop over rows and columns. It computes `nodes`, reading any others from their places."""

    width: int
    nodes: list[Node] = field(default_factory=list)
    stores: list[tuple[Node, Place]] = field(default_factory=list)
    sums: list[Node] = field(default_factory=list)  # added up over all rows and steps
    deposits: list[Deposit] = field(default_factory=list)

    @property
    def operands(self) -> list[Node]:
        """These are the values that the sweep holds in vectors without having computed them first."""
        args = [arg for node in self.nodes if isinstance(node.op, Pointwise) for arg in node.args]
        return [
            *args,
            *(node for node, _ in self.stores),
            *self.sums,
            *(each.source for each in self.deposits),
        ]


class Stage(NamedTuple):
    """A stage holds all that may be reordered or shared among threads with no barrier between.

    Its products read only what earlier stages left, so they may run in any order, or at once. Its sweeps wait for
    them, and keep their order within a row. No row reads another.
    """

    products: list[Node]
    sweeps: list[Sweep]


@dataclass
class Schedule:
    stages: list[Stage]
    targets: list[Node]  # Sweeps deposit into these, so they are cleared when the step begins.
    origins: dict[Node, Place]  # values that are there when the step begins
    homes: dict[Node, Place]  # values that a stage leaves in a record for a later one
    waiting: dict[Node, Place]  # the factors of the `d_weights` that are not on the tape
    records: dict[str, Record]
    states: Sequence[Node]
    d_weights: Sequence[WeightGradient]

    @property
    def products(self) -> list[Node]:
        return [node for stage in self.stages for node in stage.products]

    @property
    def sweeps(self) -> list[Sweep]:
        return [sweep for stage in self.stages for sweep in stage.sweeps]

    @property
    def late_sums(self) -> list[tuple[Node, Node | None]]:
        """List the (delta, operand) of each gradient that no sweep adds up. Those wait for many rows."""
        swept = {node for sweep in self.sweeps for node in sweep.sums}
        pairs = dict.fromkeys((each.delta, each.operand) for each in self.d_weights)
        return [(delta, operand) for delta, operand in pairs if operand or delta not in swept]

    def place(self, node: Node) -> Place:
        return self.homes.get(node) or self.origins[node]


def _places(space: str, nodes: Sequence[Node], lanes: int) -> tuple[dict[str, Record], dict[Node, Place]]:
    record = Record(lanes, nodes)
    return {space: record}, {node: Place(space, at) for node, at in zip(nodes, record.columns, strict=True)}


def schedule_forward(
    program: Program, saved: Sequence[Node], lanes: int, outputs: bool = True, hoisted: Sequence[Node] = ()
) -> list[Schedule]:
    """Schedule the step and then, if there are any, the `hoisted` products that it finds ready."""
    (tape, on_tape), (ahead, ready) = _places(TAPE, saved, lanes), _places(AHEAD, hoisted, lanes)
    stores = list(on_tape.items())
    stores += [(node, Place(f"output{k}", 0)) for k, node in enumerate(program.outputs) if outputs]
    step = _schedule(program.states, program.new_states, stores, ready, tape | ahead, (), lanes)
    return [step, _schedule((), (), list(ready.items()), {}, ahead, (), lanes)] if hoisted else [step]


def schedule_backward(
    derivative: Derivative,
    lanes: int,
    rows: Sequence[bool],
    weights: bool,
    deferring: bool = False,
    shared: bool = False,
) -> list[Schedule]:
    """Schedule the step and then, if it is `deferring` any, the inputs' gradients that wait with the deltas.

    `rows` says which inputs, and then which constants, get a gradient. Where a sweep's rows are `shared` among
    threads, it must not add them up, so the vectors' gradients wait as the matrices' do.
    """
    d_weights = derivative.d_weights if weights else ()
    gradients = [(node, f"d_input{k}") for k, node in enumerate(derivative.d_inputs)]
    gradients += [(node, f"{SUMMED}{k}") for k, node in enumerate(derivative.d_constants)]
    wanted = [(node, Place(name, 0)) for node, name in compress(gradients, rows) if node]
    later = [(node, to) for node, to in wanted if deferring and isinstance(node.op, Product) and not to.adds]
    sums = list(dict.fromkeys(each.delta for each in d_weights if not (each.operand or shared)))
    factors = [n for each in d_weights if each.operand or shared for n in (each.delta, each.operand) if n]
    factors += [arg for node, _ in later for arg in node.args]
    tape, saved = _places(TAPE, derivative.saved, lanes)
    deltas, waiting = _places(DELTAS, [node for node in dict.fromkeys(factors) if node not in saved], lanes)
    stores = [*waiting.items(), *(store for store in wanted if store not in later)]
    step = _schedule(
        derivative.d_new_states, derivative.d_states, stores, saved, tape | deltas, d_weights, lanes, sums
    )
    return [step, _schedule((), (), later, waiting, deltas, (), lanes)] if later else [step]


def _deposits(node: Node) -> list[Deposit]:
    match node.op:
        case Scatter(nests):
            return [Deposit(arg, nest, node) for arg, nest in zip(node.args, nests, strict=True)]
        case Largest(nest):
            return [Deposit(node.args[0], nest, node)]
        case Row() | Unit() | Const() | Product() | Gather() | Pointwise():
            return []
        case _:
            assert_never(node.op)


def _levels(nodes: list[Node], origins: Container[Node], roots: Container[Node]) -> dict[Node, int]:
    """Give each node the first level at which a sweep can have it. A level is its products and then its sweeps."""
    levels: dict[Node, int] = {}
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        args = () if node in origins else node.args
        levels[node] = max((levels[arg] for arg in args), default=0)
        # A node that mixes columns waits for the sweep that finishes its argument in all of them.
        if args and isinstance(node.op, Gather):
            levels[node] += args[0] not in origins and isinstance(args[0].op, Pointwise | Gather)
        elif args and not isinstance(node.op, Pointwise):
            levels[node] += 1
        for arg in args:
            readers[arg].append(node)
    # An outer product, which is large and made of small things, is put off until it is used and not stored.
    for node in reversed(nodes):
        outer = isinstance(node.op, Pointwise) and all(isinstance(arg.op, Gather) for arg in node.args)
        if outer and node not in origins and node not in roots:
            levels[node] = min(
                levels[each] if isinstance(each.op, Pointwise) else levels[node] for each in readers[node]
            )
    return levels


def _schedule(
    states: Sequence[Node],
    successors: Sequence[Node],
    stores: list[tuple[Node, Place]],
    given: Mapping[Node, Place],
    records: dict[str, Record],
    d_weights: Sequence[WeightGradient],
    lanes: int,
    sums: Sequence[Node] = (),
) -> Schedule:
    state, scratch = Record(lanes, states), Record(lanes)
    records = records | {BEFORE: state, AFTER: state, SCRATCH: scratch}
    origins = dict(given)
    for old, new, column in zip(states, successors, state.columns, strict=True):
        origins[old] = Place(BEFORE, column)
        stores.append((new, Place(AFTER, column)))
    roots = {*(node for node, _ in stores), *sums}
    nodes = needed(roots, origins)
    origins |= {n: Place(n.op.tensor, 0) for n in nodes if isinstance(n.op, Row) and n not in origins}
    levels = _levels(nodes, origins, roots)

    computed = [node for node in nodes if node.args and node not in origins]
    swept = {node for node in computed if isinstance(node.op, Pointwise | Gather)}
    crossing = []
    for node in computed:
        if isinstance(node.op, Product):
            crossing += [arg for arg in node.args if arg not in origins or origins[arg].space not in records]
        elif isinstance(node.op, Gather):
            crossing += [arg for arg in node.args if arg in swept]
        elif isinstance(node.op, Pointwise):
            pointwise = [arg for arg in node.args if arg in swept and isinstance(arg.op, Pointwise)]
            crossing += [arg for arg in pointwise if levels[arg] < levels[node]]
        if node not in swept:
            crossing.append(node)

    homes: dict[Node, Place] = {}
    for node in dict.fromkeys(crossing):
        # Where a value is stored anyway, it is read from there.
        home = next((place for stored, place in stores if stored is node and place.space in records), None)
        if home is None:
            home = Place(SCRATCH, scratch.add(node.width))
            stores.append((node, home))
        homes[node] = home

    sweeps: dict[tuple[int, int], Sweep] = {}

    def sweep_of(node: Node) -> Sweep:
        return sweeps.setdefault((levels[node], node.width), Sweep(node.width))

    whole = [node for node in computed if node not in swept]
    for node in computed:
        if isinstance(node.op, Pointwise):
            sweep_of(node).nodes.append(node)
        for deposit in _deposits(node):
            sweep_of(deposit.source).deposits.append(deposit)
    for node, place in stores:
        if node not in whole or place != homes[node]:
            sweep_of(node).stores.append((node, place))
    for node in sums:
        sweep_of(node).sums.append(node)
    # A gather is only a load, so every sweep that wants one makes it again.
    for sweep in sweeps.values():
        sweep.nodes[:0] = [
            n for n in dict.fromkeys(sweep.operands) if n in swept and isinstance(n.op, Gather)
        ]

    stages: list[Stage] = []
    for level in range(max(levels.values()) + 1):
        # A product lies a level above all that it reads, so those of one level do not read each other.
        products = [node for node in whole if levels[node] == level and isinstance(node.op, Product)]
        if products or not stages:
            stages.append(Stage(products, []))
        stages[-1].sweeps.extend(sweep for (at, _), sweep in sweeps.items() if at == level)
    targets = [node for node in whole if not isinstance(node.op, Product)]
    waiting = {node: place for node, place in stores if place.space == DELTAS}
    return Schedule(stages, targets, origins, homes, waiting, records, states, d_weights)
