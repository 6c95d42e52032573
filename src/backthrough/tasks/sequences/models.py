"""What training taught besides weights leads from steps to any model's answers."""

from dataclasses import dataclass

from backthrough.settings.sequences import SequencesSettings
from backthrough.tasks import CellClass, Preparation, SavedModel, Shapes, check_shapes
from backthrough.tasks.sequences.baselines import Job, Regression
from backthrough.tasks.sequences.network import SequenceNetwork
from backthrough.tasks.sequences.recordings import MOST_INPUTS
from backthrough.tasks.sequences.sound import LogMel
from backthrough.tasks.sequences.steps import ColumnLayout, Scaling, Steps
from backthrough.tasks.shared.arrays import Floats, Indices
from backthrough.tasks.shared.targets import MOST_CLASSES, Classes, Numbers


@dataclass(frozen=True)
class SequenceModels(Preparation[SequencesSettings, SequenceNetwork]):
    layout: ColumnLayout
    scaling: Scaling

    def check(self) -> None:
        inputs, classes, scaling = len(self.layout.inputs), len(self.layout.classes), self.scaling
        if not 0 < inputs <= MOST_INPUTS or classes == 1 or classes > MOST_CLASSES:
            raise ValueError("no run has so many inputs or classes")
        arrays = {"centre": scaling.centre, "factor": scaling.factor, "masked": scaling.masked}
        check_shapes(arrays, dict.fromkeys(arrays, (inputs,)))
        if scaling.masked.dtype != bool:
            raise ValueError("a mask holds numbers")

    @property
    def target(self) -> Classes | Numbers:
        layout = self.layout
        return (
            Classes(layout.classes)
            if layout.classes
            else Numbers(layout.centre, layout.spread, self.settings.interval)
        )

    @property
    def job(self) -> Job:
        return Job(self.scaling.width, self.target.outputs, self.settings.each_step)

    @property
    def log_mel(self) -> LogMel | None:
        """An export takes samples if the models read a sound's bands and nothing else."""
        mel = LogMel(self.settings.rate, self.settings.bands) if self.settings.rate else None
        return mel if mel and self.layout.inputs == mel.names else None

    def fitted_shapes(self) -> Shapes:
        return super().fitted_shapes() | {"interval": (2,)}

    def build(self, cell: CellClass, hidden: int) -> SequenceNetwork:
        return SequenceNetwork(cell, self.scaling.width, hidden, self.target.outputs, self.settings)

    def answers(
        self, model: SavedModel[SequenceNetwork], scaled: Steps, cases: Indices | None = None
    ) -> Floats:
        """Give some cases, or all, their probabilities (cases, classes) or numbers (cases, 1) in the data's units."""
        if model.kind == "blend":
            members = [self.answers(each, scaled, cases) for each in model.members]
            return self.target.blended(model.fitted, members)
        outputs = (
            model.network.outputs
            if model.network
            else self.baseline(model.name).predictor(self.job, model.fitted)
        )
        if isinstance(outputs, Regression):  # It need not describe the other cases.
            return self.target.answers(outputs(scaled, cases))
        return self.target.answers(outputs(scaled)[slice(None) if cases is None else cases])
