"""Time `bt.accelerate` on loops as they were written, forwards and backwards, and print Markdown tables.

    pip install transformers ncps snntorch pytorch-crf    # for the part `packages`
    python benchmarks/accelerated.py [readme written packages wide small uncaptured]

Run it with nothing else on the machine.
"""

import copy
from functools import partial
from statistics import geometric_mean

import torch
from timing import against, duel, header, row, run_parts
from torch import nn
from written_loops import LOOPS
from written_ports import PORTS

import backthrough as bt

DECODERS = "viterbi", "greedy"  # These are timed without gradients.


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


def timed(*calls):
    """Each call must give what the first gives."""
    torch.manual_seed(0)
    expected = calls[0]()
    for call in calls[1:]:
        torch.manual_seed(0)
        for ours, theirs in zip(call(), expected, strict=True):
            share = 5e-2 if theirs.dtype is torch.bfloat16 else 1e-3  # The loop rounds at every operation.
            torch.testing.assert_close(ours, theirs, rtol=0, atol=share * float(theirs.detach().abs().max()))
    return duel(*calls)


def plain_and_fast(module, inputs):
    fast = bt.accelerate(copy.deepcopy(module))
    return trained(module, module, inputs), trained(fast, fast, inputs)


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


def readme():
    header("As written, ms", "Training", "Inference")
    in_both_modes("B 16, T 500, H 32", Leaky(32), [torch.randn(500, 16, 32)])


def written():
    header("Loop", "Accelerated, ms", "As written", "Over a port to `bt.scan`")
    gains = {}
    for name, make in LOOPS.items():
        torch.manual_seed(0)
        module, inputs = make()
        calls, over_port = plain_and_fast(module, inputs), ""
        with torch.set_grad_enabled(name not in DECODERS):
            plain, fast = timed(*calls)
        if name in PORTS:
            # These two race apart, as whichever follows the plain loop finds the caches cold.
            ours, ported = timed(calls[1], trained(partial(PORTS[name], module), module, inputs))
            over_port = f"{ours / ported:.2f}"
        gains[name] = plain / fast
        row(name, f"{fast:.3g}", against(plain, fast), over_port)
    row("geometric mean", "", f"{geometric_mean(gains.values()):.1f}×", "")
    row("of those with a port", "", f"{geometric_mean(gains[name] for name in PORTS):.1f}×", "")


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

    header("Package", "Accelerated, ms", "As written")
    for name, module, inputs in (
        ("transformers' Mamba, 2 layers of 64", mamba(64, 2), [torch.randint(100, (4, 128))]),
        ("ncps' LTC, 24 units", LTC(8, 24), [torch.randn(16, 64, 8)]),
        ("ncps' CfC, 32 units", CfC(8, 32), [torch.randn(16, 100, 8)]),
        ("snnTorch's Leaky, 128 and 10", Spiking(), [torch.rand(100, 16, 100)]),
        ("pytorch-crf, 17 tags", CRF(17), [torch.randn(100, 32, 17), torch.randint(17, (100, 32))]),
    ):
        plain, fast = timed(*plain_and_fast(module, inputs))
        row(name, f"{fast:.3g}", against(plain, fast))


def in_both_modes(name, module, inputs):
    calls, cells = plain_and_fast(module, inputs), []
    for training in (True, False):
        with torch.set_grad_enabled(training):
            plain, fast = timed(*calls)
            cells.append(f"{plain:.3g} ({plain / fast:.2f}×)")
    row(name, *cells)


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


def wide():
    header("As written, ms", "Training", "Inference")
    in_both_modes("Mamba at the 130M model's width, 1 layer", mamba(768, 1), [torch.randint(100, (1, 128))])
    for batch, width in ((64, 256), (1, 1024), (16, 1024), (128, 512)):
        in_both_modes(f"tanh RNN, B {batch}, H {width}", Stepped(width), [torch.randn(32, batch, width)])


def small():
    header("As written, ms", "Training", "Inference")
    for steps in (8, 16, 32, 64, 128, 256):
        in_both_modes(f"tanh RNN, B 8, H 16, T {steps}", Stepped(16), [torch.randn(steps, 8, 16)])


def uncaptured():
    def reading(h):
        return h.tanh() if h[0, 0].item() < 1e9 else h

    header("As written, ms", "Training", "Inference")
    in_both_modes("tanh RNN that calls `item`, T 100", Stepped(16, reading), [torch.randn(100, 8, 16)])


if __name__ == "__main__":
    run_parts([readme, written, packages, wide, small, uncaptured])
