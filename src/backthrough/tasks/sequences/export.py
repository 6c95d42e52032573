"""A model becomes one ONNX file, from values in the data's units, or samples of sound, to its answers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from backthrough.tasks import SavedModel
from backthrough.tasks.sequences import features
from backthrough.tasks.sequences.baselines import Regression
from backthrough.tasks.sequences.dataset import MOST_WHOLE_STEPS
from backthrough.tasks.sequences.models import SequenceModels
from backthrough.tasks.sequences.network import SequenceNetwork
from backthrough.tasks.sequences.steps import Steps, carried, stretches
from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.graph import Example, Graph, no_graph
from backthrough.tasks.shared.recorder import Recorder, recordable
from backthrough.wording import listed, quoted

_TRIALS = [40, 1, 7, 23], [12]  # The file is checked on batches of these lengths.
_AXES = "batch", "steps"


@torch.no_grad()
def export(run: SequenceModels, model: SavedModel[SequenceNetwork]) -> tuple[bytes, list[str]]:
    settings, layout, members = run.settings, run.layout, model.members or [model]
    parts = [
        recordable(each.network) if each.network else run.baseline(each.name).predictor(run.job, each.fitted)
        for each in members
    ]
    for member, part in zip(members, parts, strict=True):
        if not isinstance(part, SequenceNetwork | Regression):
            raise no_graph(member.name)
    outputs = {"probabilities": (0.0, f"of {listed(map(quoted, layout.classes), 30)}")}
    if not layout.classes:
        outputs = {"prediction": (0.0, quoted(layout.target))}
        for end, shift in zip(("low", "high"), model.fitted["interval"].tolist(), strict=True):
            outputs[end] = shift, f"the {end} end of its {settings.interval:.0%} interval"
    examples = []
    for lengths in _TRIALS:
        inputs, raw = _made_up(run, np.array(lengths))
        ours = run.answers(model, run.scaling(raw))
        cases = (raw.owner, raw.position) if settings.each_step else ...
        examples.append(
            Example(inputs, [ours + shift for shift, _ in outputs.values()], layout.spread, cases)
        )

    with (recorder := Recorder(Graph())):
        batch = _Batch(run, recorder, examples[0].inputs)
        found = [
            (batch.network if isinstance(part, SequenceNetwork) else batch.baseline)(part) for part in parts
        ]
        answers = model.blended(
            each.double().softmax(-1)
            if layout.classes
            else each.double()[..., 0] * layout.spread + layout.centre
            for each in found
        )
        for name, (shift, meaning) in outputs.items():
            recorder.output(name, answers + shift, _AXES[: 1 + settings.each_step], meaning)
    about = {"model": model.name, "columns": layout.inputs, "classes": layout.classes, "rate": settings.rate}
    return recorder.graph.checked(
        about, examples, "in probability" if layout.classes else "of the target's spread"
    )


def _made_up(run: SequenceModels, lengths: Indices) -> tuple[dict[str, Any], Steps]:
    """Make random sequences of these lengths, both as the file takes them and as `predict` does."""
    raw, counts, rng = run.scaling.made_up(lengths), lengths, np.random.default_rng(0)
    given: dict[str, Any] = {"values": raw.values, "gaps": raw.gaps}
    if mel := run.log_mel:
        counts = mel.width + (lengths - 1) * mel.hop + rng.integers(mel.hop, size=len(lengths))
        given = {"sound": rng.normal(0, 0.03, counts.sum())}
        raw = Steps(np.concatenate([*map(mel, np.split(given["sound"], counts.cumsum()[:-1]))]), lengths)
    padded = {
        name: stretches(rows, counts.cumsum() - counts, counts, fill=3.0).transpose(0, 1).contiguous().numpy()
        for name, rows in given.items()
    }
    return padded | {"lengths": counts.astype(np.int64)}, raw


class _Batch:
    """This declares the file's inputs. `steps` has them scaled and end to end, and `x` as a network reads them."""

    def __init__(self, run: SequenceModels, recorder: Recorder, example: Any) -> None:
        def declared(name: str, axes: tuple[str, ...], meaning: str) -> Tensor:
            return recorder.input(name, example[name], axes, meaning)

        if mel := run.log_mel:
            sound = declared("sound", ("batch", "samples"), f"one channel at {mel.rate:,} Hz, from -1 to 1")
            counts = declared("lengths", ("batch",), "each sound's samples, after which all is padding")
            sound = sound.where(torch.ones_like(sound).cumsum(1) - 1 < counts[:, None], 0)
            self.lengths = (counts - mel.width).clamp_min(0) // mel.hop + 1
            starts = torch.arange(self.lengths.amax(0))[:, None] * mel.hop  # type: ignore[call-overload]
            padded = pad(sound, (0, mel.width))[:, starts + torch.arange(mel.width)]
            values = mel.of_windows(padded.flatten(0, 1))
        else:
            meaning = f"oldest first, with NaN where missing: {listed(map(quoted, run.layout.inputs), 30)}"
            padded = declared("values", _AXES, meaning)
            self.lengths = declared(
                "lengths", ("batch",), "each sequence's steps, after which all is padding"
            )
            values = padded.flatten(0, 1)
        gaps, time = values, features.times(padded, 1)
        if run.scaling.timed:
            meaning = (
                "the time since the step before, in seconds or the time's own unit; the first is not read"
            )
            gaps = declared("gaps", _AXES, meaning).flatten()[:, None]
        self.each_step, self.position = run.settings.each_step, time.flatten()
        scaled = run.scaling.scaled(values, self.position[:, None].eq(0), gaps, carried)
        self.steps = scaled.where((time < self.lengths[:, None, None]).flatten(0, 1), 0)
        self.rows = (torch.ones_like(self.position).cumsum(0) - 1).view_as(time[..., 0])
        self.x, self.time = self.steps[self.rows.transpose(0, 1)], time.transpose(0, 1)

    def network(self, network: Any) -> Any:
        """This pools as `pool` does, for any size of batch."""
        output = network.recurrent(self.x, None, self.lengths)[0].where(self.time < self.lengths[:, None], 0)
        if network.pooling is None:
            return network.head(output.transpose(0, 1))
        if network.pooling == "last":
            ends = output.where(self.time.eq(self.lengths[:, None] - 1), 0).sum(0)
            forward = output.shape[2] // (1 + network.recurrent.bidirectional)
            return network.head(torch.cat([ends[:, :forward], output[0, :, forward:]], 1))
        mean = network.pooling == "mean"
        return network.head(output.sum(0) / self.lengths[:, None] if mean else output.amax(0).relu())

    def baseline(self, model: Any) -> Any:
        if model.constant:
            return torch.ones_like(self.rows if self.each_step else self.lengths)[..., None] * model.bias
        if self.each_step:
            return model.outputs(features.running_summaries(self.steps, self.position)(self.rows.flatten()))[
                self.rows
            ]
        return model.outputs(features.of_sequences(model.fitted, MOST_WHOLE_STEPS)(self.x, self.lengths))
