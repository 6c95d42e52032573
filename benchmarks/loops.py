"""Time bt.scan beside a PyTorch loop, JAX's scan and mambapy, and print Markdown tables.

    pip install ".[studies]"
    python benchmarks/loops.py [training release mamba resets scaling first-call memory]

Run it with nothing else on the machine. `memory` needs Linux.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import loop_steps
import torch
from loop_steps import LOOPS
from release import released
from timing import against, header, race, row, run_parts

import backthrough as bt
from backthrough.engine.cpu import backend


def python_loop(step, state, xs):
    ys = []
    for x in zip(*(each.unbind() for each in xs), strict=True):
        state, y = step(state, x)
        ys.append(y)
    return state, torch.stack(ys)


def training_step(scan, loop):
    """A function that gives the gradients of the sum of squared outputs."""
    learned = [each.requires_grad_() for each in loop.parameters + (loop.xs if loop.learns_xs else ())]
    step = partial(loop.step, torch, loop.parameters)
    return lambda: torch.autograd.grad(scan(step, loop.state, loop.xs)[1].square().sum(), learned)


def jax_training_step(loop):
    import jax
    import jax.numpy as jnp

    def loss(parameters, xs, state):
        return jnp.square(jax.lax.scan(partial(loop.step, jnp, parameters), state, xs)[1]).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1) if loop.learns_xs else 0))
    arrays = jax.tree.map(
        lambda each: jnp.asarray(each.detach().numpy()), (loop.parameters, loop.xs, loop.state)
    )
    check(
        [torch.from_dlpack(each) for each in jax.tree.leaves(gradient(*arrays))],
        training_step(bt.scan, loop)(),
    )
    return lambda: jax.block_until_ready(gradient(*arrays))


def check(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * float(theirs.abs().max()))


def training():
    header("Loop", "Ours, ms", "PyTorch loop", "JAX")
    for name, make in LOOPS.items():
        # A rival gets the faster of two spellings of a matrix times a vector.
        loops = [make(), make(times=loop_steps.by_summing)] if name in ("selective", "delta") else [make()]
        plain = [training_step(python_loop, loop) for loop in loops]
        ours = training_step(bt.scan, loops[0])
        check(ours(), plain[0]())
        own, *rivals = race(ours, *plain, *map(jax_training_step, loops))
        row(
            name,
            f"{own:.3g}",
            against(min(rivals[: len(loops)]), own),
            against(min(rivals[len(loops) :]), own),
        )


def mamba():
    from mambapy.mamba import MambaBlock, MambaConfig

    loop, block = loop_steps.selective(), MambaBlock(MambaConfig(d_model=64, n_layers=1))
    ours, (a,) = training_step(bt.scan, loop), loop.parameters
    dt, u, b, c = (each.detach().transpose(0, 1).contiguous().requires_grad_() for each in loop.xs)

    def theirs(scan):
        return torch.autograd.grad(scan(u, dt, a, b, c, torch.zeros(128)).square().sum(), [a, dt, u, b, c])

    check(ours()[:1], theirs(block.selective_scan)[:1])
    own, *rivals = race(
        ours, partial(theirs, block.selective_scan), partial(theirs, block.selective_scan_seq)
    )
    header("Ours, ms", "mambapy's parallel scan", "Its sequential scan")
    row(f"{own:.3g}", *(against(rival, own) for rival in rivals))


def resets():
    ours, layer, cell = bt.nn.LSTM(512, 128), torch.nn.LSTM(512, 128), torch.nn.LSTMCell(512, 128)
    layer.load_state_dict(ours.state_dict())
    x, done = torch.randn(128, 8, 512, requires_grad=True), torch.rand(128, 8) < 0.02

    def by_layer():
        state, ys = (torch.zeros(1, 8, 128),) * 2, []
        for frame, keep in zip(x.unbind(), (~done).float()[..., None], strict=True):
            y, state = layer(frame[None], tuple(keep * each for each in state))
            ys.append(y)
        return torch.cat(ys)

    def by_cell():
        state, ys = (torch.zeros(8, 128),) * 2, []
        for frame, keep in zip(x.unbind(), (~done).float()[..., None], strict=True):
            state = cell(frame, tuple(keep * each for each in state))
            ys.append(state[0])
        return torch.stack(ys)

    def train(run, module):
        return torch.autograd.grad(run().square().sum(), [x, *module.parameters()])

    fused = partial(train, lambda: ours(x, resets=done)[0], ours)
    check(fused(), train(by_layer, layer))
    own, *rivals = race(fused, partial(train, by_layer, layer), partial(train, by_cell, cell))
    header("Ours, ms", "A loop over nn.LSTM", "A loop over nn.LSTMCell")
    row(f"{own:.3g}", *(against(rival, own) for rival in rivals))


def scaling():
    def without_loss(loop):
        """Hand the scan a gradient that is made once, as the loss spends its time on fresh pages."""
        learned, step = (
            loop.parameters + (loop.xs if loop.learns_xs else ()),
            partial(loop.step, torch, loop.parameters),
        )
        given = torch.ones_like(bt.scan(step, loop.state, loop.xs)[1])
        return lambda: torch.autograd.grad(bt.scan(step, loop.state, loop.xs)[1], learned, given)

    header("Ten times T", "With the loss", "The scan alone")
    for name, make in LOOPS.items():
        loops = make(), make(steps=10 * len(make().xs[0]))
        times = race(*(training_step(bt.scan, loop) for loop in loops)), race(*map(without_loss, loops))
        row(name, *(f"{long / short:.1f}×" for short, long in times))


def in_fresh_process(call, **environment):
    command = [sys.executable, "-c", f"import loops; print(*loops.{call})"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parent, env=os.environ | environment)
    return [float(word) for word in printed.split()]


def release():
    old = released(backend.host())
    header("Loop", "Ours, ms", "The last release")
    for name, make in LOOPS.items():
        own, before = race(*(training_step(scan, make()) for scan in (bt.scan, old.scan)))
        row(name, f"{own:.3g}", f"{before:.3g} ({before / own:.2f}×)")


def first_seconds(name, **sizes):
    for loop in LOOPS[name](steps=3, **sizes), LOOPS[name](batch=1, steps=5, **sizes):
        start = time.perf_counter()
        training_step(bt.scan, loop)()
        yield time.perf_counter() - start


def first_call():
    header("Loop", "Cold, s", "Then a new B and T, s")
    large = [("selective", {"channels": 4096, "order": 64}), ("delta", {"heads": 16, "width": 128})]
    for name, sizes in [*((name, {}) for name in LOOPS), *large]:
        with tempfile.TemporaryDirectory() as folder:
            cold, again = in_fresh_process(f"first_seconds({name!r}, **{sizes})", BACKTHROUGH_CACHE=folder)
        row(name + (", 262,144 numbers a state" if sizes else ""), f"{cold:.2f}", f"{again:.3f}")


def peak_megabytes(name, ours):
    from layers_process import megabytes

    scan = bt.scan if ours else python_loop
    training_step(scan, LOOPS[name](steps=2))()
    train = training_step(scan, LOOPS[name]())
    Path("/proc/self/clear_refs").write_text("5")  # The peak is measured from here.
    before = megabytes("VmRSS")
    train()
    yield megabytes("VmHWM") - before


def memory():
    header("Loop", "Ours, peak MB", "PyTorch loop")
    for name in "selective", "delta":
        (own,), (plain,) = (in_fresh_process(f"peak_megabytes({name!r}, {ours})") for ours in (True, False))
        row(name, f"{own:.0f}", against(plain, own))


if __name__ == "__main__":
    run_parts([training, release, mamba, resets, scaling, first_call, memory])
