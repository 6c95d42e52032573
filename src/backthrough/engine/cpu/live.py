"""These kernels run a program forwards on weights that are packed once, and keep its states between calls."""

from array import array
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from backthrough.engine.cpu.codegen.builder import POINTER, Code, Module, Val
from backthrough.engine.cpu.codegen.sequence import SequenceDriver
from backthrough.engine.cpu.codegen.target import host
from backthrough.engine.cpu.codegen.team import Order
from backthrough.engine.cpu.codegen.threads import ENTRY, Forward, Header, team_of
from backthrough.engine.cpu.jit import Kernel, parallel_for
from backthrough.engine.cpu.launch import workers_for
from backthrough.engine.cpu.schedule import LINE
from backthrough.engine.cpu.tiling import choose_tiling, multiplications
from backthrough.engine.ir.graph import Program
from backthrough.engine.layout import Layout

Floats = NDArray[np.float32]


class _LiveDriver(SequenceDriver):
    """A call with no threads packs the weights, and any other takes steps."""

    def emit(self) -> Module:
        def run(code: Code, call: Val) -> None:
            packed, team, layout = call.read(Header.WORKSPACE, POINTER), team_of(call), self.layout
            with code.when(team.size.equals(0)), team.sharing(worth=False) as share:
                for node in layout.packed:
                    layout.pack(code, node, call.skip(Header.WEIGHTS), packed, share)

            def work(worker: Val) -> None:
                memory = packed + layout.packed_size + worker * self.private
                self.work(code, call, worker, packed, memory, memory)

            with code.when(team.size > 0):
                self.rounds(code, call, work)

        module = Module(self.target)
        module.function(ENTRY, [POINTER], run)
        return module


class LiveKernels:
    """The program has one input, one output and no constants."""

    def __init__(self, program: Program, weights: Sequence[Floats]) -> None:
        target = host()
        self._program, self._work = program, multiplications(program.nodes)
        self._tiling, tiled, derivative = choose_tiling(program, target.lanes)
        driver = _LiveDriver(self._tiling, tiled, derivative, target, Forward(saving=False))
        self._kernel = Kernel(f"live\n{program.text()}", target, driver.emit)
        self._most_workers = torch.get_num_threads()
        self._workspace = np.empty(driver.workspace_size(self._most_workers) + LINE, np.float32)
        self._start = self._workspace.ctypes.data + -self._workspace.ctypes.data % (4 * LINE)
        addresses = list(map(_address, weights, program.weight_shapes))
        self._run(array("q", [parallel_for(), 0, 1, self._start, Order.AT_ONCE, *addresses]))

    def prepared(self, x: Floats, y: Floats, states: Sequence[Floats]) -> Callable[[], None]:
        """Return a function that fills y from x, each (steps, batch, width), and moves the states on in place."""
        program, (steps, batch, _) = self._program, x.shape
        threads = min(self._most_workers, workers_for(steps * batch * self._work))
        crew = self._tiling.shares_columns(Layout.padded(steps, batch, None), threads)
        workers = 1 if crew else min(threads, batch)
        fields = [parallel_for(), threads, workers, self._start, Order.AT_ONCE]
        fields += [0] * (2 * len(program.weight_shapes)) + [batch, steps, 0, 0, 0, 0, 0]
        for series, node in (x, program.inputs[0]), (y, program.outputs[0]):
            fields += [_address(series, (steps, batch, node.width)), batch * node.width, node.width]
        for state, width in [*zip(states, program.signature.states, strict=True)] * 2:
            fields += [_address(state, (batch, width)), 0, width]
        call = array("q", fields + [0] * workers)
        run = partial(self._kernel.run, call.buffer_info()[0])
        vars(run)["keeps_alive"] = self, call, x, y, tuple(states)
        return run

    def _run(self, call: "array[int]") -> None:
        self._kernel.run(call.buffer_info()[0])


def _address(values: Floats, shape: tuple[int, ...]) -> int:
    if values.shape != shape or values.dtype != np.float32 or not values.flags.c_contiguous:
        raise RuntimeError(
            f"Expected dense float32 of shape {shape}, but got {values.dtype} of {values.shape}"
        )
    return values.ctypes.data
