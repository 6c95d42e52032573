"""Run a sweep, stage by stage."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from backthrough.engine.gpu import launch
from backthrough.engine.gpu.outside import Values, block_of
from backthrough.engine.gpu.stages import Delay, Loop, Sweep, stages
from backthrough.engine.gpu.writer import Matrix, Port, write
from backthrough.engine.ir.graph import Node
from backthrough.engine.layout import Layout


class Time:
    """Time says which steps each sequence takes, and in which direction."""

    def __init__(self, layout: Layout, reverse: bool, device: torch.device) -> None:
        self.steps, self.batch, self.reverse, self.device = layout.steps, layout.batch, reverse, device
        given = layout.lengths_in_order()
        self.ragged = layout.rows < layout.steps * layout.batch
        self.lengths = (
            torch.full((self.batch,), self.steps, device=device) if given is None else given.to(device)
        )

    @cached_property
    def _times(self) -> Tensor:
        return torch.arange(self.steps, device=self.device)[:, None]

    def series(self, value: Tensor) -> Tensor:
        return value.expand(self.steps, self.batch, -1)

    def cleaned(self, value: Tensor) -> Tensor:
        """Return a series with zeros past each sequence's length."""
        value = self.series(value)
        return torch.where((self._times < self.lengths)[..., None], value, 0) if self.ragged else value

    def delayed(self, value: Tensor, first: Tensor) -> Tensor:
        begins = self._times == (self.lengths - 1 if self.reverse else 0)
        return torch.where(begins[..., None], first, self.series(value).roll(-1 if self.reverse else 1, 0))

    def last(self, value: Tensor, first: Tensor) -> Tensor:
        ends = 0 if self.reverse else self.lengths - 1
        found = self.series(value)[ends, torch.arange(self.batch, device=self.device)]
        return torch.where(self.lengths[:, None] > 0, found, first)


class Kernel:
    def __init__(self, sweep: Sweep, loop: Loop, device: torch.device) -> None:
        self.source, self.roles = write(sweep, loop)
        self.table = torch.from_numpy(self.source.table).to(device, torch.int32)
        self.reads = [role.node for role in self.roles if isinstance(role, Port) and role.kind == "read"]

    def run(self, time: Time, values: Values, ports: dict[Port, Tensor]) -> None:
        """Fill the ports that the kernel writes, and make those that are missing."""
        values.of(self.reads)
        start, direction = (time.steps - 1, -1) if time.reverse else (0, 1)
        arguments: list[Tensor | int] = [self.table, time.lengths, time.batch, time.steps, start, direction]
        for role in self.roles:
            if isinstance(role, Matrix):
                tensor = block_of(values.weights, *role).flatten()
            elif role.kind == "read":
                tensor = values.known[role.node]
            else:
                if role not in ports:
                    lead = (time.steps, time.batch) if role.kind == "stored" else (time.batch,)
                    ports[role] = torch.empty(*lead, role.node.width, dtype=torch.float32, device=time.device)
                tensor = ports[role]
                if role.kind == "stored":
                    values.known[role.node] = tensor
            tensor = time.series(tensor if tensor.stride(-1) == 1 else tensor.contiguous())
            arguments += [tensor, *tensor.stride()[:2]]
        launch.launch(self.source, time.batch, arguments)


class Runner:
    def __init__(self, sweep: Sweep, device: torch.device) -> None:
        self.sweep = sweep
        self.stages = [
            each if isinstance(each, Delay) else Kernel(sweep, each, device) for each in stages(sweep)
        ]
        self.kernels = [stage for stage in self.stages if isinstance(stage, Kernel)]
        self.read = {arg for node in sweep.nodes for arg in sweep.args(node)}
        self.read.update(sweep.results, sweep.totals, sweep.carried.values())

    def run(
        self, time: Time, values: Values, first: Sequence[Tensor], into: Mapping[Node, Tensor]
    ) -> tuple[list[Tensor], dict[Node, Tensor]]:
        """Return the last states, and the totals that the kernels kept. `values` can then give any result.

        The series of the nodes in `into` are written to those tensors.
        """
        carried = self.sweep.carried
        ports = {Port("first", state): tensor for state, tensor in zip(carried, first, strict=True)}
        ports |= {Port("stored", node): tensor for node, tensor in into.items()}
        for stage in self.stages:
            if isinstance(stage, Kernel):
                stage.run(time, values, ports)
                continue
            (new,), start = values.of([carried[stage.state]]), ports[Port("first", stage.state)]
            ports[Port("last", stage.state)] = time.last(new, start)
            if stage.state in self.read:
                values.known[stage.state] = time.delayed(new, start)
        for place, value in zip(into.values(), values.of(list(into)), strict=True):
            if value is not place:
                place.copy_(value)
        totals = {port.node: tensor for port, tensor in ports.items() if port.kind == "total"}
        return [ports[Port("last", state)] for state in carried], totals
