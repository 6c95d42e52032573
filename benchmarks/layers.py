"""Time the layers beside torch.nn, JAX and ONNX Runtime, and print Markdown tables.

    pip install ".[studies]"
    python benchmarks/layers.py [--avx2] [PART ...]

The parts are training, release, inference, sample, one, compiled, packed, cells, guard, cores, scaling,
recompute, first-call and memory.

Run it with nothing else on the machine. `memory` needs Linux. `--avx2` holds us, PyTorch and JAX to AVX2.
"""

import compileall
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import patch

import torch
from layers_process import train
from layers_rivals import jax_training, onnx_inference
from peak import peak_rate
from release import released, source
from timing import SHAPES, against, duel, header, hold_to_avx2, race, row, run_parts
from torch.nn.utils.rnn import pack_padded_sequence

import backthrough as bt
from backthrough.cells import CELLS
from backthrough.engine.cpu import backend
from backthrough.engine.cpu.codegen.threads import Backward
from backthrough.engine.cpu.codegen.weights import WORTH_A_THREAD
from backthrough.engine.ir import derive
from backthrough.engine.ir.operations import Row
from backthrough.engine.layout import Layout
from backthrough.engine.plans import survey
from backthrough.nn.stepping import find_plan

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HERE = Path(__file__).parent


def contenders(cell, shape):
    batch, steps, inputs, hidden = shape
    theirs, ours = getattr(torch.nn, cell)(inputs, hidden), getattr(bt.nn, cell)(inputs, hidden)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs, torch.randn(steps, batch, inputs)


def training():
    rate, means = peak_rate(backend.host()), []
    print(f"The peak of fused multiply-adds is {rate / 1e6:.0f} GFLOP/s.\n")
    header("Cell", "Shape", "Ours, ms", "torch.nn", "JAX", "Share of the peak")
    for cell, gates in GATES.items():
        gains = []
        for name, (batch, steps, inputs, hidden) in SHAPES.items():
            ours, theirs, x = contenders(cell, SHAPES[name])
            scans = [jax_training(theirs, x, hoisted) for hoisted in (False, True)]
            own, plain, *jax = race(partial(train, ours, x), partial(train, theirs, x), *scans)
            share = 2 * batch * steps * gates * hidden * (2 * inputs + 3 * hidden) / own / rate
            row(cell, name, f"{own:.3g}", against(plain, own), against(min(jax), own), f"{share:.0%}")
            gains.append(plain / own)
        means.append(f"{cell} {geometric_mean(gains):.1f}×")
    print("\nGeometric mean over torch.nn:", ", ".join(means))


def release():
    old, means = released(backend.host()).nn, []
    header("Training: the last release's time over ours", *SHAPES)
    for cell in GATES:
        gains = []
        for shape in SHAPES.values():
            ours, _, x = contenders(cell, shape)
            own, before = race(partial(train, ours, x), partial(train, getattr(old, cell)(*shape[2:]), x))
            gains.append(before / own)
        row(cell, *(f"{gain:.2f}" for gain in gains))
        means += gains
    print(f"\nGeometric mean: {geometric_mean(means):.2f}×")


def inference():
    header("Cell", "Shape", "Ours, ms", "torch.nn", "ONNX Runtime")
    for cell in GATES:
        for name, shape in (SHAPES | {"one": (1, 120, 14, 32)}).items():
            ours, theirs, x = contenders(cell, shape)
            session = onnx_inference(theirs, x)
            with torch.inference_mode():
                own, plain, onnx = race(partial(ours, x), partial(theirs, x), session)
            row(cell, name, f"{own:.3g}", against(plain, own), against(onnx, own))


def drawn_shapes(count=60):
    """Each size is drawn evenly in its logarithm. A shape of over 100 GFLOP for an LSTM is drawn again."""
    draw, shapes = random.Random(0), []
    while len(shapes) < count:
        ranges = (1, 256), (1, 1000), (8, 1024), (8, 1024)
        batch, steps, inputs, hidden = shape = tuple(
            round(low * (high / low) ** draw.random()) for low, high in ranges
        )
        if 24 * batch * steps * hidden * (inputs + hidden) <= 1e11:
            shapes.append(shape)
    return shapes


def sample():
    gains, infer = {}, torch.inference_mode()(lambda layer, x: layer(x))
    for shape, cell in product(drawn_shapes(), GATES):
        ours, theirs, x = contenders(cell, shape)
        for mode, call in ("training", train), ("inference", infer):
            own, plain = duel(partial(call, ours, x), partial(call, theirs, x))
            gains.setdefault((cell, mode), []).append((plain / own, shape))
    header("Cell", "Mode", "Geometric mean", "Under 1.2×", "Under 0.95×", "Worst, at B, T, I, H")
    for (cell, mode), each in gains.items():
        counts = [str(sum(gain < limit for gain, _ in each)) for limit in (1.2, 0.95)]
        row(
            cell,
            mode,
            f"{geometric_mean(gain for gain, _ in each):.1f}×",
            *counts,
            "{:.2f}× at {}".format(*min(each)),
        )
    print(
        "\nUnder 1×:",
        *(f"{key} {shape} {gain:.2f}" for key in gains for gain, shape in gains[key] if gain < 1),
        sep="\n",
    )


def one():
    """Inference on one sequence of 120 steps, with as many inputs as units."""
    widths = 32, 64, 128, 256, 512
    header("Ours, ms (ONNX Runtime's time over ours)", *(f"H {width}" for width in widths))
    for cell in GATES:
        times = []
        for width in widths:
            ours, theirs, x = contenders(cell, (1, 120, width, width))
            session = onnx_inference(theirs, x)
            with torch.inference_mode():
                own, onnx = race(partial(ours, x), session)
            times.append(f"{own:.3g} ({onnx / own:.1f}×)")
        row(cell, *times)


def compiled():
    """The rival is a loop over `torch.compile` of the same cell, which needs a C++ compiler."""

    def loop(step, x):
        state = [x.new_zeros(x.shape[1], layer.hidden_size)] * 2
        for frame in x:
            state = step(frame, *state)
        layer.zero_grad()
        state[0].sum().backward()

    header("peephole", "Ours, ms", "A loop over the cell", "A loop over the compiled cell")
    for name in "small", "text":
        batch, steps, inputs, hidden = SHAPES[name]
        layer, x = bt.nn.Recurrent("peephole", inputs, hidden), torch.randn(steps, batch, inputs)
        steppers = layer.cells[0], torch.compile(layer.cells[0], dynamic=False)
        own, *rivals = race(partial(train, layer, x), *(partial(loop, step, x) for step in steppers))
        row(name, f"{own:.3g}", *(against(rival, own) for rival in rivals))


def packed():
    def train_packed(layer, sequences):
        layer.zero_grad()
        layer(sequences)[1][0].sum().backward()

    header("Cell", "Ours, ms", "torch.nn")
    for cell in GATES:
        ours, theirs, x = contenders(cell, SHAPES["text"])
        sequences = pack_padded_sequence(x, torch.randint(10, 101, x.shape[1:2]), enforce_sorted=False)
        own, plain = race(partial(train_packed, ours, sequences), partial(train_packed, theirs, sequences))
        row(cell, f"{own:.3g}", against(plain, own))


def cells():
    pairs = [
        ("peephole", "lstm"),
        ("gru-cho", "gru"),
        (f"{HERE.parent}/docs/reset_lstm.py:ResetLSTM", "lstm"),
    ]
    header("Time over the standard cell's", *SHAPES)
    for pair in pairs:
        ratios = []
        for batch, steps, inputs, hidden in SHAPES.values():
            x = torch.randn(steps, batch, inputs)
            other, standard = race(*(partial(train, bt.nn.Recurrent(c, inputs, hidden), x) for c in pair))
            ratios.append(f"{other / standard:.2f}")
        row(" / ".join(cell.rpartition(":")[2] for cell in pair), *ratios)


def guard():
    """A subclass counts as a user's cell, so its step runs on every call. Both run the same kernels."""

    def find(cell, batch):
        find_plan(cell, survey(cell), batch=batch)

    header("Finding the kernels, ms: built in / a user's", *SHAPES)
    for name in "rnn", "gru", "lstm":
        kinds, times = (CELLS[name], type("Mine", (CELLS[name],), {})), []
        for batch, _, inputs, hidden in SHAPES.values():
            built_in, users = race(*(partial(find, kind(inputs, hidden), batch) for kind in kinds))
            times.append(f"{built_in:.3f} / {users:.2f}")
        row(name, *times)


def cores():
    """Count, without timing, how an LSTM's backward pass is dealt out. Only the sums grow with the threads."""
    counts = 2, 8, 64
    header(
        "Workers; their sums, in MB and against one worker's products",
        *(f"{count} threads" for count in counts),
    )
    for name, (batch, steps, inputs, hidden) in (SHAPES | {"8, 50, 1024, 1024": (8, 50, 1024, 1024)}).items():
        cell = CELLS["lstm"](inputs, hidden)
        kernels, counted = find_plan(cell, survey(cell)).kernels, []
        sums = kernels.launcher.driver(Backward((False,), True)).layout.sums_size
        for count in counts:
            with patch.object(torch, "get_num_threads", lambda count=count: count):
                workers = kernels.workers(Layout.padded(steps, batch))
            # The sums are added by the whole team if they are large, and by one thread if not.
            added = (workers - 1) * sums / (count if (workers - 1) * sums > WORTH_A_THREAD else 1)
            products = (
                batch * steps * 4 * hidden * (inputs + 2 * hidden) / (workers if workers > 1 else count)
            )
            counted.append(f"{workers}; {4e-6 * workers * sums:.1f} MB, {added / products:.1%}")
        row(name, *counted)


def scaling():
    def train_on_state(layer, x):
        """The same loss. Through `output[-1]`, PyTorch also fills a gradient as large as the output with zeros."""
        layer.zero_grad()
        layer(x)[1][0].sum().backward()

    header("Cell", "Shape", "Loss on the state: 10 T", "10 B", "On output[-1]: 10 T", "10 B")
    for cell in GATES:
        for name in "small", "jena", "text":
            ours, _, x = contenders(cell, SHAPES[name])
            inputs = x, x.repeat(10, 1, 1), x.repeat(1, 10, 1)
            ratios = []
            for step in train_on_state, train:
                base, *larger = race(*(partial(step, ours, each) for each in inputs))
                ratios += [f"{ms / base:.1f}×" for ms in larger]
            row(cell, name, *ratios)


def recompute():
    """The design not taken: save only inputs and states, and compute the gates again on the way back."""

    def rows_only(forward, *_):
        return tuple(node for node in forward if isinstance(node.op, Row))

    header("Recomputing over saving", *SHAPES)
    for cell in "gru", "lstm":
        ratios = []
        for batch, steps, inputs, hidden in SHAPES.values():
            saving, lean = (bt.nn.Recurrent(cell, inputs, hidden) for _ in range(2))
            x = torch.randn(steps, batch, inputs)
            with (
                tempfile.TemporaryDirectory() as folder,
                patch.dict(os.environ, BACKTHROUGH_CACHE=folder),
                patch.object(derive, "_to_save", rows_only),
                patch.object(backend, "_kernels", {}),
            ):
                train(lean, x)
            slower, base = race(partial(train, lean, x), partial(train, saving, x))
            ratios.append(f"{slower / base:.2f}")
        row(cell, *ratios)


def in_fresh_process(*arguments, **environment):
    command = [sys.executable, HERE / "layers_process.py", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def first_call():
    """Each version runs from a fresh copy with its bytecode, as it would if installed."""

    def seconds(cell, folder):
        with tempfile.TemporaryDirectory() as cache:
            run = partial(
                in_fresh_process, "first_call", cell, BACKTHROUGH_CACHE=cache, PYTHONPATH=str(folder)
            )
            return run(), run()

    header("First training step, s: now (the last release)", "Cold", "Cached", "Then a new B and T")
    with tempfile.TemporaryDirectory() as now:
        shutil.copytree(Path(bt.__file__).parent, Path(now, "backthrough"))
        folders = now, source("backthrough")
        for folder in folders:
            compileall.compile_dir(folder, quiet=1)
        for cell in "rnn", "gru", "lstm":
            times = [(cold[0], cached[0], cold[1]) for cold, cached in map(partial(seconds, cell), folders)]
            row(cell, *(f"{own:.3f} ({before:.3f})" for own, before in zip(*times, strict=True)))


def memory():
    header("Peak MB, ours / torch.nn", *SHAPES)
    for mode, cell in [*(("training", cell) for cell in GATES), ("inference", "LSTM")]:
        peaks = [
            " / ".join(
                f"{in_fresh_process('peak', who, cell, mode, *shape):.0f}" for who in ("ours", "torch")
            )
            for shape in SHAPES.values()
        ]
        row(f"{cell}, {mode}", *peaks)
    sizes = ", ".join(f"{size:.0f}" for size in in_fresh_process("drift"))
    print(f"\nResident MB after each 200 of 1,000 steps of varying shape: {sizes}")


if __name__ == "__main__":
    parts = [
        training,
        release,
        inference,
        sample,
        one,
        compiled,
        packed,
        cells,
        guard,
        cores,
        scaling,
        recompute,
        first_call,
        memory,
    ]
    if "--avx2" in sys.argv:
        hold_to_avx2()
    run_parts(parts)
