"""A cell becomes a stream, from each event of a case to the probabilities of the next."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from backthrough.errors import InputError
from backthrough.nn.scanning import scan
from backthrough.streaming import Stream, stream
from backthrough.tasks.events.logs.models import LogNetwork
from backthrough.tasks.events.logs.traces import MARKER, OTHER
from backthrough.wording import quoted

TOLERANCE = 1e-4
_STEPS = 40


@torch.no_grad()
def stream_of_log(model: LogNetwork, names: Sequence[str]) -> Stream:
    """Return the stream only once it has reproduced `predict`."""
    width, table, timed = len(names), model.embedding.weight, model.gap_scale is not None
    marker, no_gap = torch.tensor([[width + MARKER]]), torch.full((1, 1), torch.nan)
    _, start = model.steps((marker, no_gap))
    start = [state[:, 0] for state in ([start] if isinstance(start, Tensor) else start)]
    named = torch.arange(float(width + OTHER))

    def whole(x: Tensor) -> Tensor:
        # A number that names no event is any other event.
        chosen = (x[:, :1] == named).float()
        read = chosen @ table[:OTHER] + (1 - chosen.sum(1, keepdim=True)) * table[OTHER]
        if timed:
            first = scan(lambda flag, _: (torch.zeros(1), flag > 0), torch.ones(1), len(x))[1]
            read = torch.cat([read, model.times(x[:, 1:].masked_fill(first, torch.nan)[:, 0])], 1)
        return model.logits(model.head(model.recurrent(read, start)[0])).softmax(1)

    codes, gaps = model.made_up(1, _STEPS, model.gap_scale)
    frames = np.column_stack([codes[0, 1:], gaps[0, 1:]][: 1 + timed])
    live, expected = stream(whole, frames, time=0), model(codes, gaps).softmax(1)[0].numpy()
    if not (off := np.abs(live(frames)[-1] - expected).max()) <= TOLERANCE:
        raise InputError(f"The stream's probabilities differ from those of `predict` by {off:.1e}.")
    live.reset()
    gap = ", and the time since the one before, or NaN" * timed
    live.notes = [
        f"A frame is the number of a case's next event{gap}. The output is the probability of each number coming next.",
        f"The numbers are {', '.join(f'{code} {quoted(name)}' for code, name in enumerate(names))}.",
    ]
    return live
