"""Random scans at everyday widths, drawn so that together they take every path of the CPU's kernels."""

import math
from contextlib import contextmanager
from functools import partial
from itertools import combinations
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional

from backthrough.engine.cpu import staging
from backthrough.engine.cpu.codegen.sequence import WAITING_ROWS
from backthrough.engine.cpu.codegen.threads import Backward
from backthrough.engine.cpu.groups import GroupedKernels
from backthrough.engine.cpu.sequences import SequenceKernels
from backthrough.engine.ir.operations import Product

SMOOTH = [torch.tanh, torch.sigmoid, torch.sin, functional.softsign, functional.silu, functional.gelu]
BOUNDED = SMOOTH[:4]

STRATEGIES = (
    *("hoisting", "alternation", "crew", "workers", "checkpoints", "lanes", "carried"),
    *("chains", "constants", "tiles", "flushes", "lengths", "reverse", "float64"),
)
_LARGE_WEIGHTS = "hoisting", "alternation", "crew"
_EXCLUSIVE = {
    ("crew", "workers"),
    *((each, other) for each in _LARGE_WEIGHTS for other in ("checkpoints", "lanes")),
    *(("lanes", other) for other in ("chains", "lengths", "flushes")),
}
PAIRS = [pair for pair in combinations(STRATEGIES, 2) if pair not in _EXCLUSIVE]


class RandomProgram(nn.Module):
    """`random` is a `random.Random`. The step has several states, inputs and outputs, each a tuple."""

    def __init__(self, random):
        super().__init__()
        self.random, self.weights, self.layers = random, nn.ParameterList(), nn.ModuleList()
        self.family = random.choices(["dense", "matrix", "narrow"], [6, 2, 2])[0]
        self.threads, self.reverse = random.randint(1, 3), random.random() < 0.4
        self.batch, self.steps = self._size(1, 130), self._size(1, 40)
        if self.family != "dense" and random.random() < 0.6:  # A checkpoint comes every 8 to 32 steps.
            self.steps = random.randint(9, 50)
        if self.family == "narrow" and random.random() < 0.4:  # A tile holds up to 384 such sequences.
            self.batch = random.randint(400, 700)
        self.lengths = None
        if random.random() < 0.35:
            self.lengths = torch.tensor([random.randint(0, self.steps) for _ in range(self.batch)])
        # Rounding puts one value in ten million on the other side of a kink, so only small programs get one.
        self.activations = SMOOTH + [torch.relu, torch.abs] * (self.batch * self.steps < 40)
        self.updates, self.heads = [], []
        getattr(self, f"_draw_{self.family}")()
        self.xs = tuple(map(self._input, self.inputs))
        self.first = tuple(torch.randn(self.batch, *shape) / 2 for shape in self.states)
        self.dtype = torch.float64 if random.random() < 0.15 else torch.float32
        del self.random

    def forward(self, states, xs):
        new = []
        for update in self.updates:
            new.append(update([*states, *xs, *new]))
        return tuple(new), tuple(head([*states, *xs, *new]) for head in self.heads)

    def _size(self, low, high):
        size = int(math.exp(self.random.uniform(math.log(low), math.log(high + 1))))
        return min(high, 1 << (size - 1).bit_length()) if self.random.random() < 0.3 else size

    def _weight(self, *shape):
        self.weights.append(nn.Parameter(torch.randn(shape) / 2))
        return self.weights[-1]

    def _gain(self, width):
        """Draw a vector that all sequences share, or one for each."""
        return self._weight(*self.random.choice([(width,), (self.batch, width)]))

    def _input(self, width):
        steps, batch = self.steps, self.batch
        return self.random.choice(
            [
                lambda: torch.randn(steps, batch, width),
                lambda: torch.randn(batch, steps, width).transpose(0, 1),
                lambda: torch.randn(steps, batch, 2 * width + 3)[..., 3::2],
                lambda: torch.randn(2 * steps, batch, width + 5)[::2, :, 2:-3],
                lambda: torch.randn(steps, 1, width).expand(-1, batch, -1),
                lambda: torch.randn(1, batch, width).expand(steps, -1, -1),
            ]
        )()

    def _layer(self, before, after):
        """Draw a linear layer. Where one of the right size exists, it may be tied to that, or to its transpose."""
        tied = [layer for layer in self.layers if layer.weight.shape == (after, before)]
        tied += [
            partial(_transposed, layer) for layer in self.layers if layer.weight.shape == (before, after)
        ]
        if tied and self.random.random() < 0.5:
            return self.random.choice(tied)
        self.layers.append(nn.Linear(before, after, bias=self.random.random() < 0.7))
        return self.layers[-1]

    def _chain(self, source, widths, width, inner):
        """Draw up to three layers from a value to a width, mostly with nothing between them."""
        random, moves = self.random, []
        sizes = [widths[source], *random.choices(inner, k=random.choice([0, 0, 1, 1, 2]))]
        for before, after in zip(sizes, [*sizes[1:], width], strict=True):
            if moves and random.random() < 0.25:
                moves.append(random.choice(self.activations))
            moves.append(self._layer(before, after))

        def run(values):
            value = values[source]
            for move in moves:
                value = move(value)
            return value

        return run

    def _draw_dense(self):
        random = self.random
        low, high = random.choice([(1, 512), (1, 512), (64, 512), (1, 48)])
        pool = [self._size(low, high) for _ in range(3)]
        hidden, self.inputs = (random.choices(pool, k=random.choice([1, 1, 2, most])) for most in (3, 2))
        self.states, widths = [(width,) for width in hidden], [*hidden, *self.inputs]
        for own, width in enumerate(hidden):
            sources = [own, len(hidden) + own % len(self.inputs), random.randrange(len(widths))]
            terms = [self._chain(each, widths, width, pool) for each in sources[: random.randint(2, 3)]]
            self.updates.append(self._update(own, width, terms))
            widths.append(width)
        self.heads.append(lambda values: values[-1])
        if random.random() < 0.6:
            self.heads.append(self._chain(random.randrange(len(widths)), widths, self._size(1, high), pool))

    def _update(self, own, width, terms):
        random = self.random
        kind, squash, gain = random.randrange(6), random.choice(BOUNDED), self._gain(width)
        heads = math.gcd(width, random.choice([2, 3, 4, 8]))
        blocks = self._weight(heads, width // heads, width // heads) if kind == 4 and width <= 128 else None

        def update(values):
            old, (first, *rest) = values[own], (term(values) for term in terms)
            total = sum(rest, first)
            if kind == 0:
                return old + first.sigmoid() * (squash(sum(rest)) - old)
            if kind == 1:
                return squash(total * gain)
            if kind == 2:
                return 0.5 * total
            if kind == 3:
                return squash(functional.layer_norm(total, (width,), eps=0.1))
            if blocks is not None:
                mixed = torch.einsum("bhi,hij->bhj", old.unflatten(1, (heads, -1)), blocks).flatten(1)
                return squash(total + mixed / width**0.5)
            return torch.tanh(total)

        return update

    def _draw_matrix(self):
        """A matrix for each head takes in outer products, and a vector beside it may have weights."""
        random = self.random
        heads, rows, columns, width = random.randint(1, 4), *(self._size(4, 32) for _ in range(3))
        self.states, self.inputs = [(heads, rows, columns), (width,)], [heads * rows, heads * columns]
        keep, widths = self._gain(heads), [0, width, *self.inputs]
        mix = self._chain(1, widths, width, [3, 8]) if random.random() < 0.7 else lambda values: values[1]
        key = (
            self._chain(1, widths, heads * columns, [4])
            if random.random() < 0.5
            else lambda values: values[3]
        )

        def matrix(values):
            left, right = (
                values[2].unflatten(1, (heads, rows, 1)),
                key(values).unflatten(1, (heads, 1, columns)),
            )
            return keep.sigmoid()[..., None, None] * values[0] + left * right.tanh()

        def read(values):
            return torch.einsum("bhrc,bhc->bhr", values[4], values[3].unflatten(1, (heads, columns))).flatten(
                1
            )

        self.updates = [matrix, lambda values: torch.tanh(mix(values) + read(values).mean(1, keepdim=True))]
        self.heads = [read]

    def _draw_narrow(self):
        """A few numbers with no product, as in a physical model."""
        random = self.random
        width, count = random.randint(1, 2), random.randint(1, 3)
        self.states, self.inputs = [(width,)] * count, [width] * random.randint(1, 2)
        spread = self._weight(32 // width) if random.random() < 0.4 else None

        def update(own, other, gain, squash, values):
            drive = values[other] * gain + values[count]
            if spread is not None:
                bands = drive[..., None] * spread
                drive = torch.cat([bands.tanh(), bands.sin()], -1).sigmoid().mean(-1)
            return squash(0.7 * values[own] + drive)

        for own in range(count):
            other = random.randrange(count + len(self.inputs) + own)
            self.updates.append(partial(update, own, other, self._gain(width), random.choice(BOUNDED)))
        self.heads = [lambda values: values[-1] * values[0]]


def _transposed(layer, value):
    return value @ layer.weight


@contextmanager
def strategies():
    """Yields a set that gains the strategies of each launch in the block, but for those of trials."""
    reached, begin, forward = set(), SequenceKernels._begin, GroupedKernels.forward

    def note(kernels, variant, layout, workers, tensors):
        call, tiling, nodes = (
            begin(kernels, variant, layout, workers, tensors),
            kernels.tiling,
            kernels.program.nodes,
        )
        backward = isinstance(variant, Backward)
        products = [node for node in nodes if isinstance(node.op, Product)]
        taken = {
            "hoisting": tiling.hoisted,
            "alternation": tiling.alternates and layout.steps > 1,
            "crew": tiling.shared and workers == 1 and call.threads > 1,
            "workers": workers > 1,
            "checkpoints": backward and 0 < tiling.segment < layout.steps,
            "carried": backward and kernels.launcher.derivative.carried,
            "chains": any(arg in products for node in products for arg in node.args),
            "constants": kernels.signature.constants,
            "tiles": layout.batch > workers * tiling.rows,
            "flushes": backward and products and layout.rows > workers * WAITING_ROWS,
            "lengths": layout.lengths is not None,
            "reverse": layout.reverse,
            "float64": kernels.program.dtype is torch.float64,
        }
        if not staging.current.get():
            reached.update(name for name, is_taken in taken.items() if is_taken)
        return call

    def note_lanes(kernels, layout, *rest):
        if layout.lengths is None and not staging.current.get():
            reached.add("lanes")
        return forward(kernels, layout, *rest)

    with (
        patch.multiple(SequenceKernels, _begin=note, _key=lambda *_: None),
        patch.object(GroupedKernels, "forward", note_lanes),
    ):
        yield reached
