"""Write the function that takes one stream a step on. It follows the schedule of the CPU's kernels."""

import math
from collections.abc import Iterable, Sequence
from typing import assert_never

import torch

from backthrough.engine.cpu.live import Floats
from backthrough.engine.cpu.schedule import AFTER, BEFORE, SCRATCH, Place, Sweep, schedule_forward
from backthrough.engine.ir.graph import Node, Program, Unsupported, needed
from backthrough.engine.ir.nest import Nest
from backthrough.engine.ir.operations import Const, Gather, Largest, Pointwise, Product, Row, Scatter, Unit
from backthrough.streaming.c.arithmetic import EXPRESSIONS, literal
from backthrough.streaming.c.delays import with_rings
from backthrough.streaming.c.loops import Loops
from backthrough.streaming.c.products import product
from backthrough.streaming.c.text import function


class StepWriter:
    """Once made, it holds the parts of the file as text, in which `$` stands for the file's name."""

    def __init__(self, program: Program, weights: Sequence[Floats], prefix: str = "$") -> None:
        self.prefix, self.real = prefix, "double" if program.dtype is torch.float64 else "float"
        self.program, self.rings = with_rings(program)
        self.schedule, self.weights = schedule_forward(self.program, (), lanes=1)[0], weights
        self.state_numbers = {column: k for k, column in enumerate(self.schedule.records[BEFORE].columns)}
        self.tables: dict[str, Floats] = {}
        self.functions: list[str] = []
        self.locals: dict[str, int] = {}  # These are the widths of the arrays on the stack.
        self.operations = 0
        self._read: set[str] = set()
        self._products: dict[Product, str] = {}
        self.fields = [f"float state{k}[{node.width}];" for k, node in enumerate(self.program.states)]
        self.body = self._body()

    def _body(self) -> list[str]:
        lines = []
        for node in self.schedule.targets:
            start = literal(-math.inf if isinstance(node.op, Largest) else 0, self.real)
            lines.append(_each(node.width, f"{self._array(node)}[i] = {start};"))
        for products, sweeps in self.schedule.stages:
            lines += map(self._product, products)
            lines += [line for sweep in sweeps for line in self._sweep(sweep)]
        for k, node in enumerate(self.program.states):
            lines.append(_each(node.width, f"s->state{k}[i] = $_settled(next{k}[i]);"))
        for k, (length, width) in enumerate(self.rings):
            # Each value is held twice, so that the last `length` of them always lie in a row.
            self.fields += [f"float ring{k}[{2 * length * width}];", f"long oldest{k};"]
            twice = f"s->ring{k}[s->oldest{k} + i] = s->ring{k}[s->oldest{k} + {length * width} + i]"
            lines.append(_each(width, f"{twice} = $_settled(output{k + 1}[i]);"))
            lines.append(
                f"s->oldest{k} = s->oldest{k} < {(length - 1) * width} ? s->oldest{k} + {width} : 0;"
            )
        lines.append(_each(self.program.outputs[0].width, "y[i] = output0[i];"))
        head = [f"{self.real} {name}[{width}];" for name, width in self.locals.items()]
        rings = sorted(name for name in self._read if name.startswith("ring"))
        head += [f"const float *{name} = s->{name} + s->oldest{name.removeprefix('ring')};" for name in rings]
        return [*head, *["(void)x;"] * ("input0" not in self._read), *lines]

    def function(self, head: str) -> str:
        """Give the step as a function of `x` and `y`, and of `s` if the head names that."""
        return function(head, ["(void)s;"] * (" *s," in head and not self.fields) + self.body)

    @property
    def state_floats(self) -> int:
        return sum(self.program.signature.states) + sum(
            2 * length * width + 1 for length, width in self.rings
        )

    def _named(self, place: Place, width: int) -> str:
        self._read.add(place.space)
        if place.space == BEFORE:
            return f"s->state{self.state_numbers[place.column]}"
        if place.space == "input0":
            return "x"
        if place.space.startswith("ring"):
            return place.space
        name = place.space
        if place.space in (AFTER, SCRATCH):
            name = f"next{self.state_numbers[place.column]}" if place.space == AFTER else f"a{place.column}"
        self.locals[name] = width
        return name

    def _array(self, node: Node) -> str:
        if isinstance(node.op, Unit):
            name = f"{self.prefix}_weights{node.op.block.weight}"
            self.tables[name] = self.weights[node.op.block.weight].ravel()
            return name
        return self._named(self.schedule.origins.get(node) or self.schedule.homes[node], node.width)

    def _product(self, node: Node) -> str:
        assert isinstance(node.op, Product)
        if node.op not in self._products:
            name = self._products[node.op] = f"{self.prefix}_product{len(self._products)}"
            matrices = [self.weights[block.weight] for block in node.op.matrices]
            bias = next((self.weights[block.weight] for block in node.op.biases), None)
            self.tables[f"{name}_weights"], function = product(name, self.real, matrices, bias)
            self.functions.append(function)
        self.operations += 2 * node.width * sum(arg.width for arg in node.args)
        name = self._products[node.op]
        arrays = [self._named(self.schedule.place(each), each.width) for each in (*node.args, node)]
        return f"{name}({name}_weights, {', '.join(arrays)});"

    def _sweep(self, sweep: Sweep) -> list[str]:
        """An activation is a long chain of operations. In a loop of its own, more of them are under way at once."""
        nests = [node.op.nest for node in sweep.nodes if isinstance(node.op, Gather)]
        loops = Loops(sweep.width, nests + [each.nest for each in sweep.deposits])
        here, computed, lines = loops.column(Nest.run(0, sweep.width)), set(sweep.nodes), list[str]()
        kept: dict[Node, str] = {}

        def value(node: Node) -> str:
            if isinstance(node.op, Const):
                return literal(node.op.value, self.real)
            if node in kept or node not in computed:
                return f"{kept.get(node) or self._array(node)}[{here}]"
            match node.op:
                case Gather(nest):
                    return f"{self._array(node.args[0])}[{loops.column(nest)}]"
                case Pointwise():
                    return f"v{node.index}"
                case Row() | Unit() | Product() | Scatter() | Largest():
                    raise AssertionError(f"{node.op!r} is not computed in a sweep")
                case _:
                    assert_never(node.op)

        def definitions(roots: list[Node]) -> list[str]:
            own = {node for node in computed if isinstance(node.op, Pointwise) and node not in kept}
            given = {arg for node in own for arg in node.args}.union(roots) - own
            nodes = [node for node in needed(roots, given) if node in own]
            return [
                f"const {self.real} {value(node)} = {_expression(node, self.real, map(value, node.args))};"
                for node in nodes
            ]

        activations = [node for node in sweep.nodes if node.op in (Pointwise.SIGMOID, Pointwise.TANH)]
        for node in activations if sweep.width > 1 else ():
            lines += loops.around([*definitions([node]), f"t{node.index}[{here}] = {value(node)};"])
            kept[node], self.locals[f"t{node.index}"] = f"t{node.index}", node.width
        body = definitions([*(node for node, _ in sweep.stores), *(each.source for each in sweep.deposits)])
        body += [f"{self._named(place, node.width)}[{here}] = {value(node)};" for node, place in sweep.stores]
        for source, nest, target in sweep.deposits:
            into = f"{self._array(target)}[{loops.column(nest)}]"
            new = value(source)
            if isinstance(target.op, Largest):
                body.append(f"if ({new} > {into} || {new} != {new}) {into} = {new};")
            else:
                body.append(f"{into} += {new};")
        pointwise = sum(isinstance(node.op, Pointwise) for node in sweep.nodes)
        self.operations += sweep.width * (pointwise + len(sweep.deposits))
        return lines + loops.around(body)


def _expression(node: Node, real: str, operands: Iterable[str]) -> str:
    if not isinstance(node.op, Pointwise) or node.op not in EXPRESSIONS[real]:
        raise Unsupported(f"computes {node.op!r}, for which there is no C yet")
    return EXPRESSIONS[real][node.op].format(*operands)


def _each(width: int, statement: str) -> str:
    return f"for (long i = 0; i < {width}; i++) {statement}"
