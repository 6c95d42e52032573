"""A model of a log becomes one ONNX file, from a case's events so far to the probabilities of the next."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from backthrough.tasks import SavedModel
from backthrough.tasks.events.logs.models import LogModel, LogNetwork, LogTable
from backthrough.tasks.events.logs.traces import MARKER
from backthrough.tasks.shared.graph import Example, Graph, no_graph
from backthrough.tasks.shared.recorder import Recorder, recordable

_CHECKS = (3, 40), (1, 0), (7, 1)  # Each has so many cases of so many events.
_AXES = "batch", "steps"


@torch.no_grad()
def export(
    model: SavedModel[Any], predictor: Callable[[SavedModel[Any]], LogModel], names: Sequence[str]
) -> tuple[bytes, list[str]]:
    members, whole, marker = model.members or [model], predictor(model), len(names) + MARKER
    parts = [recordable(each) if isinstance(each, LogNetwork) else each for each in map(predictor, members)]
    for member, part in zip(members, parts, strict=True):
        if not isinstance(part, LogNetwork | LogTable):
            raise no_graph(member.name)
    scale = next((part.gap_scale for part in parts if isinstance(part, LogNetwork)), None)
    examples = []
    for shape in _CHECKS:
        codes, gaps = whole.made_up(*shape, scale)
        inputs = {"events": codes[:, 1:].numpy(), "gaps": gaps[:, 1:].double().numpy()}
        examples.append(Example(inputs, [whole(codes, gaps).softmax(1).numpy()]))

    with (recorder := Recorder(Graph())):
        meaning = f"oldest first, each as its place in the metadata's list `events`, or {marker - 1} if it is not there"
        codes = pad(
            recorder.input("events", examples[0].inputs["events"], _AXES, meaning), (1, 0), value=marker
        )
        if scale is not None:
            meaning = (
                "the time since the event before, in seconds or in the log's own numbers; NaN if unknown"
            )
            gaps = pad(recorder.input("gaps", examples[0].inputs["gaps"], _AXES, meaning), (1, 0))
            # The marker has no gap, and nor has the first event, whatever is given for it.
            gaps = gaps.where(torch.ones_like(codes).cumsum(1) > 2, torch.nan)
        else:
            gaps = codes  # Nothing reads them.
        chances = model.blended(
            _table(part, pad(codes, (1, 0), value=marker))
            if isinstance(part, LogTable)
            else part(codes, gaps).softmax(1).double()
            for part in parts
        )
    meaning = "of each entry of `events` being next; the last two are any other event, and the end"
    recorder.output("probabilities", chances, ["batch"], meaning)
    return recorder.graph.checked({"model": model.name, "events": list(names)}, examples, "in probability")


def _table(model: LogTable, codes: Tensor) -> Tensor:
    """Do what `Transitions.spread` does, with a list of the table's entries, so that the file stays sparse."""
    column = torch.ones_like(codes[:, :1])
    chances = column * model.log_rates.double().exp()
    for level in model.table.levels:
        key = (codes[:, -level.length :] * model.table.symbols ** torch.arange(level.length)).sum(1)
        found, entries = key[:, None].eq(torch.tensor(level.keys)).double(), level.shares.tocoo()
        chances = chances * (found @ torch.tensor(level.leftover[:-1, None] - 1) + 1)
        shares = found[:, torch.tensor(entries.row)] * torch.tensor(entries.data)
        chances = chances.scatter_add(1, column * torch.tensor(entries.col), shares)
    return chances / chances.sum(1, keepdim=True)
