"""A finished run, as users hold it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import nn

from backthrough.errors import InputError
from backthrough.files import write_outputs
from backthrough.runs.files import distrusting
from backthrough.runs.folder import RunFolder
from backthrough.runs.models import ModelStore
from backthrough.runs.own_cells import check_same_cell
from backthrough.runs.results import FitKey
from backthrough.runs.samples import sample_files
from backthrough.runs.streams import cell_to_stream, model_to_export
from backthrough.settings import PredictOptions, UpdateOptions, flag
from backthrough.settings.events import SampleOptions
from backthrough.stats import Metric
from backthrough.tables import follow_choices
from backthrough.tasks import Samples, SavedModel, task_class
from backthrough.wording import listed

if TYPE_CHECKING:
    from backthrough.streaming import Stream


def load(path: str | os.PathLike[str], *, cells: str | type | Iterable[str | type] = ()) -> "Run":
    """Open a finished run.

    No code is imported for it. To use a cell of your own, name it again in `cells`, as its class
    or as "file.py:Class".
    """
    folder = RunFolder(path)
    if not folder.holds_a_run():
        problem = "is not a run folder" if folder.path.exists() else "does not exist"
        raise InputError(f"{folder.path} {problem}. Name the folder that `backthrough compare` wrote.")
    manifest = folder.read_manifest()
    if not folder.results.exists():
        raise InputError(f"The run in {folder.path} is not finished. Repeat its command to resume it.")
    named = {}
    for spec in [cells] if isinstance(cells, str | type) else cells:
        cell = task_class(manifest.task).preparation_class.load_cell(spec)
        name = spec.rpartition(":")[2] if isinstance(spec, str) else spec.__name__
        if name in manifest.own_cells:
            check_same_cell(name, cell, manifest.own_cells[name], manifest.own_outputs.get(name, []))
            named[name] = cell
    return Run(folder, named)


class Run:
    """The results and models of a comparison. `compare_*` and `load` return one."""

    def __init__(self, folder: RunFolder, cells: Mapping[str, Any]) -> None:
        folder = RunFolder(folder.path.absolute())
        manifest = folder.read_manifest()
        self.path: Path = folder.path
        self.report: Path = folder.report
        self.settings: dict[str, Any] = manifest.settings.to_dict()
        self.results: dict[str, Any] = folder.read_results()
        """The content of `results.json`."""
        fits = [FitKey(*key) for key in self.results["fits"]]
        refits = [FitKey(*key) for key in self.results.get("refits", ())]
        self._store = ModelStore(folder, manifest, fits, Metric(**self.results["metrics"][0]), cells, refits)
        self._predictors: dict[tuple[str, int | None, bool], SavedModel[nn.Module]] = {}

    @property
    def best(self) -> str:
        """The model that did best on validation data. It may be a baseline."""
        return str(self.results["best"])

    @property
    def verdict(self) -> str:
        return str(self.results["verdict"])

    @property
    def scores(self) -> pd.DataFrame:
        """Test scores, a row for each model."""
        scores = {name: model["test"] for name, model in self.results["models"].items()}
        return pd.DataFrame(list(scores.values()), pd.Index(list(scores), name="model"), dtype=float)

    def predict(self, data: Any, **options: Any) -> pd.DataFrame:
        """Predictions for a file or a DataFrame, in the data's units.

        The options are those of `backthrough predict`: `model`, `seed`, `replay`, `refit`,
        the flags for reading, for trees `nodes`, for logs `top`, for series `pretrained`, and for texts `text`,
        `threshold` and `encoder`. Its `attrs["notes"]` say how the data was read, and which model was used.
        """
        chosen = PredictOptions.from_dict(options)
        model = self._predictor(chosen.model, chosen.seed, chosen.refit)
        preparation = self._store.preparation_of(model)
        for name in chosen.task_specific:
            if getattr(chosen, name) not in (None, False) and name not in preparation.predict_options:
                raise InputError(f"{flag(name)} does not apply to a run of {self._store.manifest.task}.")
        with torch.no_grad(), distrusting(self.path):
            predictions = follow_choices(
                chosen, self._store.manifest.settings, lambda each: preparation.predict(data, model, each)
            )
        which = f"seed {model.seed}" if model.seed is not None else "a baseline"
        if model.members and model.seed is None:
            which = f"of {listed(dict.fromkeys(member.name for member in model.members))}"
        if model.refitted:
            which += ", refitted on all the data"
        elif self._store.refits:
            which += ", as it was judged and not refitted"
        notes = predictions.attrs.get("notes", ())
        predictions.attrs["notes"] = [*notes, f"Predicted with {model.name}, {which}."]
        return predictions

    def sample(self, data: Any = None, **options: Any) -> pd.DataFrame:
        """Let the model of an events run continue each piece or case in `data`, or start a new one.

        The options are those of `backthrough sample`: `steps`, `seed`, `temperature`, `count`, `model`, `step`
        and the flags for reading. The result has a row for each event. With `out` it is also written, as CSV or MIDI.
        """
        chosen = SampleOptions.from_dict(options)
        samples = self._sample(data, chosen)
        if chosen.out is not None:
            self._write_samples(samples, Path(chosen.out).expanduser(), data)
        return samples.table

    def _sample(self, data: Any, options: SampleOptions) -> Samples:
        model = self._predictor(options.model, None, True)
        preparation = self._store.preparation_of(model)
        with torch.no_grad(), distrusting(self.path):
            samples = follow_choices(
                options, self._store.manifest.settings, lambda each: preparation.sample(data, model, each)
            )
        how = f"a temperature of {options.temperature:g} and the seed {options.seed}"
        samples.table.attrs["notes"].append(f"Drew from {model.name}, with {how}.")
        return samples

    def _write_samples(self, samples: Samples, out: Path, data: Any) -> list[Path]:
        with distrusting(self.path):
            files = sample_files(samples, out, data)
        self._store.folder.check_no_links(*files)
        write_outputs(files)
        return list(files)

    def _predictor(self, name: str | None, seed: int | None, refit: bool) -> SavedModel[nn.Module]:
        choice = name or self.best, seed, refit
        if choice not in self._predictors:
            self._predictors[choice] = self._store.load(*choice[:2], refit=refit)
        return self._predictors[choice]

    def totals(self, predictions: pd.DataFrame) -> pd.DataFrame | None:
        """What `predict` returned, summed for each group; `None` if the run has no groups."""
        with distrusting(self.path):
            return self._store.preparation.totals(predictions)

    def update(self, data: Any, **options: Any) -> "Run":
        """Refit and recalibrate a series run's chosen models on newer data, and return the new run.

        The options are those of `backthrough update`, such as `out`. This run stays as it is.
        """
        from backthrough.runs.update import (
            update,  # It draws a report, whose libraries `predict` does without.
        )

        return Run(update(self._store, data, UpdateOptions.from_dict(options)), self._store.cells)

    def network(self, model: str | None = None, *, seed: int | None = None, refit: bool = True) -> nn.Module:
        """A cell's trained PyTorch model; by default the best cell's."""
        saved = self._store.load(model or self._best_cell(), seed, refit=refit)
        if saved.network is None:
            raise InputError(f"{saved.name} is a {saved.kind}, not a network.")
        return saved.network

    def export(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        model: str | None = None,
        seed: int | None = None,
        refit: bool = True,
        stream: bool = False,
    ) -> Path:
        """Write a model as ONNX, once it has passed a check in ONNX Runtime.

        By default it is `best`, as for `predict`, and goes to the run's `export` folder. With `stream`, the file
        is that of `self.stream()`. A path that ends in .c gets that stream, or a forecast from one window, as C.
        """
        return self._export(out, model, seed, refit, stream)[0]

    def stream(self, model: str | None = None, *, seed: int | None = None, refit: bool = True) -> "Stream":
        """A cell of a run on sequences or on a log, which takes a frame at a time. Its `notes` say what that is."""
        name, notes = cell_to_stream(self.results, model, self._best_cell())
        saved = self._store.load(name, seed, refit=refit)
        with distrusting(self.path):
            live = self._store.preparation_of(saved).stream(saved)
        live.notes += notes
        return live

    def _export(
        self,
        out: str | os.PathLike[str] | None,
        model: str | None,
        seed: int | None,
        refit: bool,
        stream: bool = False,
    ) -> tuple[Path, list[str]]:
        if stream or Path(out or "").suffix.lower() == ".c":
            name, notes = cell_to_stream(self.results, model, self._best_cell())
            saved = self._store.load(name, seed, refit=refit)
            path = Path(out).expanduser() if out else self._store.folder.exports / f"{name}_stream.onnx"
            self._store.folder.check_no_links(path, path.with_suffix(".h"))
            with distrusting(self.path):
                preparation = self._store.preparation_of(saved)
                made = preparation.stream(saved) if stream else preparation.for_c(saved)
                made.notes += notes
                return made.export(path), made.notes
        name, notes = model_to_export(self.results, self._store, model)
        saved = self._store.load(name, seed, refit=refit)
        path = self._store.folder.exports / f"{saved.name}.onnx" if out is None else Path(out).expanduser()
        if path.suffix.lower() != ".onnx":
            raise InputError(f"--out names the model's file, which ends in .onnx or .c, unlike {path}.")
        self._store.folder.check_no_links(path)
        with distrusting(self.path):
            content, lines = self._store.preparation_of(saved).export(saved)
        write_outputs({path: content})
        return path, [*lines, *notes]

    def _best_cell(self) -> str:
        if self.results["best_cell"] is None:
            raise InputError("The training of every cell diverged, so the run has no network.")
        return str(self.results["best_cell"])

    def _repr_html_(self) -> str:
        """Show the verdict and the scores in a notebook."""
        from backthrough.report.notebook import notebook_html  # `predict` does without its libraries.

        return notebook_html(self.results, self.report)

    def __repr__(self) -> str:
        return f"<Run {str(self.path)!r}: {self.verdict}>"
