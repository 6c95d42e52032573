"""Time a training step on a GPU beside cuDNN, the loop and torch.compile, and print Markdown tables.

    pip install ".[gpu]"
    python benchmarks/gpu.py [cells loops builds]

`builds` needs no GPU. It compiles each kernel for compute capabilities 8.0 and 9.0, and reports what that uses.
"""

import sys
from functools import partial

import torch
from gpu_builds import CAPABILITIES, built, sources_of
from loop_steps import LOOPS
from loops import check, python_loop, training_step
from timing import against, header, race, row, run_parts

import backthrough as bt

BATCH, STEPS, INPUTS = 32, 256, 64
# A cell with recurrent weights is as wide as fits on the chip.
HIDDEN = {"peephole": 64, "gru-cho": 64, "slstm": 64}
HIDDEN |= dict.fromkeys(("mingru", "lru", "mlstm", "mamba", "deltanet"), 256)
STANDARD = dict.fromkeys(
    ("rnn", "lstm", "gru"), 64
)  # These leave cuDNN only for what it lacks, such as resets.
# These are built but not timed. A narrow cell keeps more of its step in one kernel.
NARROW = [("mlstm", 16), ("mlstm", 64), ("deltanet", 32), ("mamba", 32)]


def waiting(call):
    def run():
        call()
        torch.cuda.synchronize()

    return run


def need_a_gpu():
    if not torch.cuda.is_available():
        sys.exit("This part needs a GPU. `python benchmarks/gpu.py builds` needs none.")
    torch.backends.cudnn.allow_tf32 = False  # All rivals work in float32.
    print(f"{torch.cuda.get_device_name()}, a training step in ms\n")


def compiled(step):
    """Compile one step. A whole loop of hundreds would take many minutes."""
    torch.compiler.reset()
    return torch.compile(step, dynamic=False)


def gradients(output, module):
    return torch.autograd.grad(output.square().sum(), list(module.parameters()))


def cell_rivals(layer, x):
    (cell,), lstm = layer.cells, torch.nn.LSTM(INPUTS, layer.hidden_size, device=x.device)
    first = tuple(x.new_zeros(x.shape[1], width) for width in cell.state_sizes)

    def step(state, inputs):
        new = cell(*inputs, *state)
        return (new, new[0]) if isinstance(new, tuple) else ((new,), new)

    def loop(step):
        return gradients(python_loop(step, first, (x,))[1], cell)

    ours = lambda: gradients(layer(x)[0], cell)  # noqa: E731
    check(ours(), loop(step))
    return ours, lambda: gradients(lstm(x)[0], lstm), partial(loop, step), partial(loop, compiled(step))


def cells():
    need_a_gpu()
    header("Cell", "Units", "Ours", "cuDNN's LSTM", "Loop", "Loop over a compiled step", "Path")
    for name, hidden in HIDDEN.items():
        layer = bt.nn.Recurrent(name, INPUTS, hidden, device="cuda")
        own, *rivals = race(
            *map(waiting, cell_rivals(layer, torch.randn(STEPS, BATCH, INPUTS, device="cuda")))
        )
        row(name, str(hidden), f"{own:.3g}", *(against(rival, own) for rival in rivals), layer.explain())


def loop_rivals(loop):
    ours, plain = training_step(bt.scan, loop), training_step(python_loop, loop)
    check(ours(), plain())
    step = compiled(partial(loop.step, torch, loop.parameters))
    return ours, plain, training_step(lambda _, state, xs: python_loop(step, state, xs), loop)


def loops():
    need_a_gpu()
    header("Loop", "Ours", "Loop", "Loop over a compiled step")
    for name, make in LOOPS.items():
        with torch.device("cuda"):
            loop = make()
        own, *rivals = race(*map(waiting, loop_rivals(loop)))
        row(name, f"{own:.3g}", *(against(rival, own) for rival in rivals))


def sources(name, hidden):
    """List the kernels of a cell or loop. They do not depend on the number of steps."""
    if name in LOOPS:
        loop = LOOPS[name](steps=1)
        return sources_of(partial(bt.scan, partial(loop.step, torch, loop.parameters), loop.state, loop.xs))
    layer, x = bt.nn.Recurrent(name, INPUTS, hidden), torch.zeros(1, BATCH, INPUTS)
    return sources_of(partial(layer, x, resets=torch.zeros(1, BATCH) if name in STANDARD else None))


def builds():
    print("The most that any of a step's kernels uses, on compute capabilities 8.0 / 9.0\n")
    header("Step", "Units", "Kernels", "Registers a thread", "Spilled bytes a thread", "Shared bytes")
    for name, hidden in [*STANDARD.items(), *HIDDEN.items(), *NARROW, *dict.fromkeys(LOOPS).items()]:
        kernels = sources(name, hidden)
        uses = [
            zip(*(built(source, capability) for source in kernels), strict=True)
            for capability in CAPABILITIES
        ]
        most = [f"{max(old)} / {max(new)}" for old, new in zip(*uses, strict=True)]
        row(name, str(hidden or ""), str(len(kernels)), *most)


if __name__ == "__main__":
    run_parts([cells, loops, builds])
