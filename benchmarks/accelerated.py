"""Time `bt.accelerate` on loops as they were written, forwards and backwards, and print Markdown tables.

    pip install transformers ncps snntorch pytorch-crf    # for the part `packages`
    python benchmarks/accelerated.py [written packages sizes uncaptured float64]

Each figure is the median over rounds, and a round visits every case, so that a slow spell spoils none. The last table
sets the figures beside their aims. Run it with nothing else on the machine.
"""

import copy
import sys
import time
from functools import partial
from statistics import geometric_mean, median
from unittest.mock import patch

import torch
from layers_process import train
from timing import SHAPES, header, row
from torch import nn
from written_loops import LOOPS
from written_ports import PORTS

import backthrough as bt
from backthrough.engine.cpu.jit import Kernel

DECODERS = "viterbi", "greedy"  # These are timed without gradients.
ROUNDS, TURN_SECONDS = 9, 0.04
AIMS = dict.fromkeys(PORTS, 4) | {"kalman": 10, "rssm": 4, "complex_lru": 4, "slstm_bf16": 3}
AIMS |= {"viterbi": 3, "greedy": 3}
# For each input of a loop, these are the axis of its batch and that of its time.
BATCH_FIRST, TIME_FIRST = (0, 1), (1, 0)
AXES = {
    "mamba": [(0, 2)] * 2,
    "rk4": [(0, None), (None, 0)],
    "hbv": [(None, 0)],
    "recurrent_ppo": [TIME_FIRST, TIME_FIRST, (1, None), (1, None)],
    "greedy": [(0, None)],
    "compressor": [(None, 0)],
    **{name: [BATCH_FIRST] * 2 for name in ("rwkv", "mlstm", "ltc", "rssm", "conv_lstm")},
}


def trained(function, module, inputs):
    """Return a function that gives the outputs, and the gradients of the sum of their squares."""
    weights = [each for each in module.parameters() if each.requires_grad]

    def call():
        outputs = function(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if not torch.is_grad_enabled():
            return outputs
        loss = sum(each.square().sum() for each in outputs)
        return *outputs, *torch.autograd.grad(loss, weights, materialize_grads=True)

    return call


def fast_twin(module):
    """The two share their weights, so that where those lie in memory favours neither."""
    return bt.accelerate(copy.deepcopy(module, {id(each): each for each in module.parameters()}))


def plain_and_fast(module, inputs):
    fast = fast_twin(module)
    return trained(module, module, inputs), trained(fast, fast, inputs)


class Pair:
    """Two calls that give the same take turns. `gain` is the first's time over the second's."""

    def __init__(self, first, second, training=True, compare=True):
        self.calls, self.training, self.rounds, self.cold = (first, second), training, [], []
        with torch.set_grad_enabled(training):
            torch.manual_seed(0)
            expected = first()
            for _ in range(3):  # The first call compiles, and the third is as all later ones are.
                torch.manual_seed(0)
                found = second()
        for ours, theirs in zip(found, expected, strict=True) if compare else ():
            share = 5e-2 if theirs.dtype is torch.bfloat16 else 1e-3  # The loop rounds at every operation.
            torch.testing.assert_close(ours, theirs, rtol=0, atol=share * float(theirs.detach().abs().max()))

    def take_turns(self):
        """Time each call twice: with the caches as its rival left them, and then after itself, as in training."""
        cold, warm, end = ([], []), ([], []), time.perf_counter() + TURN_SECONDS
        with torch.set_grad_enabled(self.training):
            while time.perf_counter() < end:
                for k in 0, 1:
                    for times in cold, warm:
                        start = time.perf_counter()
                        self.calls[k]()
                        times[k].append(1e3 * (time.perf_counter() - start))
        self.rounds.append([median(own) for own in warm])
        self.cold.append([median(own) for own in cold])

    @property
    def gain(self):
        return median(first / second for first, second in self.rounds)

    @property
    def cold_gain(self):
        return median(first / second for first, second in self.cold)

    def cells(self):
        first, second = map(median, zip(*self.rounds, strict=True))
        return f"{second:.3g}", f"{first:.3g} ({self.gain:.1f}×)"


def at_least(what, figure, aim):
    return what, f"{figure:.2f}×", f"at least {aim}×", figure >= aim


def compiles_again(name, fast, inputs):
    """Call a loop on a shorter sequence, and on a smaller batch."""
    axes = AXES.get(name, [TIME_FIRST] * len(inputs))
    with patch.object(Kernel, "__init__", autospec=True, side_effect=Kernel.__init__) as made:
        for which in (1, 0):
            given = [
                each if own[which] is None else each.narrow_copy(own[which], 0, each.shape[own[which]] - 3)
                for each, own in zip(inputs, axes, strict=False)
            ]
            with torch.set_grad_enabled(name not in DECODERS):
                trained(fast, fast, given)()
    return made.called


# A part yields its pairs. Once they have been timed it prints its table, and yields its figures with their aims.
def written():
    pairs, ports, again = {}, {}, []
    for name, make in LOOPS.items():
        torch.manual_seed(0)
        module, inputs = make()
        fast = fast_twin(module)
        ours = trained(fast, fast, inputs)
        pairs[name] = Pair(trained(module, module, inputs), ours, name not in DECODERS)
        if name in PORTS:
            ports[name] = Pair(ours, trained(partial(PORTS[name], module), module, inputs))
        again += [name] * compiles_again(name, fast, inputs)
    yield [*pairs.values(), *ports.values()]
    header("Loop", "Accelerated, ms", "As written", "Gain with cold caches", "Our time over a port's")
    for name, pair in pairs.items():
        row(name, *pair.cells(), f"{pair.cold_gain:.1f}×", f"{ports[name].gain:.2f}" if name in ports else "")
    means = [geometric_mean(pairs[name].gain for name in names) for names in (pairs, ports)]
    cold = [geometric_mean(pairs[name].cold_gain for name in names) for names in (pairs, ports)]
    row("geometric mean", "", f"{means[0]:.1f}×", f"{cold[0]:.1f}×", "")
    row("of those with a port", "", f"{means[1]:.1f}×", f"{cold[1]:.1f}×", "")
    furthest = max(ports, key=lambda name: ports[name].gain)
    yield [
        *(at_least(name, pairs[name].gain, aim) for name, aim in AIMS.items()),
        no_slower("conv_lstm", pairs["conv_lstm"]),
        at_least("All the loops", means[0], 6),
        at_least("Those with a port", means[1], 7),
        (
            f"Furthest from its port: {furthest}",
            f"{ports[furthest].gain:.2f}",
            "at most 1.3",
            ports[furthest].gain <= 1.3,
        ),
        ("Compile again for a new length or batch size", ", ".join(again) or "none", "none", not again),
    ]


def no_slower(what, pair):
    return what, f"{1 / pair.gain - 1:+.1%}", "under 5% more time", 1 / pair.gain < 1.05


class Calling(nn.Module):
    def __init__(self, inner, pick):
        super().__init__()
        self.inner, self.pick = inner, pick

    def forward(self, *inputs):
        return self.pick(self.inner(*inputs))


def mamba(width, layers):
    from transformers import MambaConfig, MambaModel

    config = MambaConfig(vocab_size=100, hidden_size=width, num_hidden_layers=layers, use_cache=False)
    # The whole output is normalised, so the sum of its squares has no gradient.
    return Calling(MambaModel(config), lambda result: result.last_hidden_state[..., ::2])


class Spiking(nn.Module):
    """This is the network of snnTorch's tutorials."""

    def __init__(self):
        from snntorch import Leaky

        super().__init__()
        self.fc1, self.lif1 = nn.Linear(100, 128), Leaky(beta=0.9)
        self.fc2, self.lif2 = nn.Linear(128, 10), Leaky(beta=0.9)

    def forward(self, x):
        mem1, mem2 = self.lif1.init_leaky(), self.lif2.init_leaky()
        spikes, potentials = [], []
        for step in range(len(x)):
            hidden, mem1 = self.lif1(self.fc1(x[step]), mem1)
            spike, mem2 = self.lif2(self.fc2(hidden), mem2)
            spikes.append(spike)
            potentials.append(mem2)
        return torch.stack(spikes), torch.stack(potentials)


def packages():
    from ncps.torch import LTC, CfC
    from torchcrf import CRF

    pairs = {
        name: Pair(*plain_and_fast(module, inputs))
        for name, module, inputs in (
            ("transformers' Mamba, 2 layers of 64", mamba(64, 2), [torch.randint(100, (4, 128))]),
            ("ncps' LTC, 24 units", LTC(8, 24), [torch.randn(16, 64, 8)]),
            ("ncps' CfC, 32 units", CfC(8, 32), [torch.randn(16, 100, 8)]),
            ("snnTorch's Leaky, 128 and 10", Spiking(), [torch.rand(100, 16, 100)]),
            ("pytorch-crf, 17 tags", CRF(17), [torch.randn(100, 32, 17), torch.randint(17, (100, 32))]),
        )
    }
    wide = in_both_modes(mamba(768, 1), [torch.randint(100, (1, 128))])
    yield [*pairs.values(), *wide]
    header("Package, unchanged", "Accelerated, ms", "As written")
    names = [f"One layer of Mamba at the 130M model's width, {mode}" for mode in ("training", "inference")]
    for name, pair in (*pairs.items(), *zip(names, wide, strict=True)):
        row(name, *pair.cells())
    yield [*(at_least(name, pair.gain, 3) for name, pair in pairs.items()), *map(no_slower, names, wide)]


def in_both_modes(module, inputs):
    calls = plain_and_fast(module, inputs)
    return Pair(*calls), Pair(*calls, training=False)


def gains(title, cases):
    yield [pair for pairs in cases.values() for pair in pairs]
    header(title, "Training", "Inference")
    for name, pairs in cases.items():
        row(name, *(f"{pair.gain:.2f}×" for pair in pairs))


class Leaky(nn.Module):
    """This is the README's example."""

    def __init__(self, size):
        super().__init__()
        self.mix, self.leak = nn.Linear(size, size), nn.Parameter(torch.zeros(size))

    def forward(self, x):
        h, states = torch.zeros_like(x[0]), []
        for t in range(len(x)):
            keep = self.leak.sigmoid()
            h = keep * h + (1 - keep) * torch.tanh(x[t] + self.mix(h))
            states.append(h)
        return torch.stack(states)


class Stepped(nn.Module):
    def __init__(self, width, finish=torch.tanh):
        super().__init__()
        self.linear, self.finish = nn.Linear(width, width), finish

    def step(self, x, h):
        return self.finish(x + self.linear(h))

    def forward(self, x):
        h, hs = torch.zeros_like(x[0]), []
        for frame in x:
            h = self.step(frame, h)
            hs.append(h)
        return torch.stack(hs)


class Stopping(Stepped):
    """This stops by a test on its data, as a decoder does."""

    def forward(self, x, lengths):
        h, clock, hs = torch.zeros_like(x[0]), torch.zeros_like(lengths), []
        for frame in x:
            h, clock = self.step(frame, h), clock + 1
            hs.append(h)
            if (clock >= lengths).all():
                break
        return torch.stack(hs)


def sizes():
    cases = {"The README's loop: B 16, T 500, H 32": in_both_modes(Leaky(32), [torch.randn(500, 16, 32)])}
    for batch, steps, width in (8, 64, 16), (8, 256, 16), (64, 32, 256), (1, 32, 1024):
        x = torch.randn(steps, batch, width)
        cases[f"A tanh RNN: B {batch}, T {steps}, H {width}"] = in_both_modes(Stepped(width), [x])
    given = [torch.randn(1000, 8, 16), torch.linspace(100, 200, 8)]
    cases["A tanh RNN that breaks on its data, at step 200 of 1,000"] = in_both_modes(Stopping(16), given)
    yield from gains("Gain", cases)
    yield []


def uncaptured():
    def reading(h):
        return h.tanh() if h[0, 0].item() < 1e9 else h

    cases = {
        f"A tanh RNN {why}: B 8, T {steps}, H 16": in_both_modes(
            Stepped(16, finish), [torch.randn(steps, 8, 16)]
        )
        for why, finish, lengths in (
            ("that is too short", torch.tanh, (8, 16)),
            ("that calls `item`", reading, (16, 100)),
        )
        for steps in lengths
    }
    yield from gains("Left as Python", cases)
    yield [no_slower(name, min(pairs, key=lambda pair: pair.gain)) for name, pairs in cases.items()]


def float64():
    cells = {"GRU": [], "LSTM": []}
    for cell, pairs in cells.items():
        for batch, steps, inputs, hidden in SHAPES.values():
            layer = getattr(nn, cell)(inputs, hidden).double()
            x, fast = torch.randn(steps, batch, inputs).double(), bt.accelerate(copy.deepcopy(layer))
            pairs.append(Pair(partial(train, layer, x), partial(train, fast, x), compare=False))
    yield [pair for pairs in cells.values() for pair in pairs]
    header("Training in float64", *SHAPES)
    for cell, pairs in cells.items():
        row(cell, *(f"{pair.gain:.1f}×" for pair in pairs))
    yield [
        at_least(f"{cell} in float64", geometric_mean(pair.gain for pair in pairs), 3)
        for cell, pairs in cells.items()
    ]


def main():
    known = {part.__name__: part for part in (written, packages, sizes, uncaptured, float64)}
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"There is no part {min(unknown)!r}. Choose from {', '.join(known)}.")
    torch.manual_seed(0)
    began, parts = time.perf_counter(), [known[name]() for name in sys.argv[1:] or known]
    pairs = [pair for part in parts for pair in next(part)]
    ready = time.perf_counter()
    for turn in range(ROUNDS):
        for pair in pairs:
            # A pair of long calls has averaged over its own time, and takes every third round.
            if turn % 3 == 0 or sum(pair.rounds[-1]) < 300:
                pair.take_turns()
    print(f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads.", end=" ")
    print(
        f"Compiling and checking took {ready - began:.0f} s, and timing {time.perf_counter() - ready:.0f} s.\n"
    )
    figures = []
    for part in parts:
        figures += next(part)
        print()
    header("Figure", "Measured", "Aim", "Met")
    for *cells, met in figures:
        row(*cells, "yes" if met else "**no**")


if __name__ == "__main__":
    main()
