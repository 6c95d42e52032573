"""The models of a run's last fold, rebuilt from their files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from backthrough.errors import InputError
from backthrough.runs.files import distrusting
from backthrough.runs.folder import RunFolder
from backthrough.runs.manifest import Manifest
from backthrough.runs.results import FitKey
from backthrough.settings import Settings
from backthrough.stats import Metric
from backthrough.tasks import AnyPreparation, Arrays, Fit, SavedModel
from backthrough.tasks.records import check_shapes
from backthrough.training.outline import outline, stored_numbers

_ALLOWANCE = 2**26  # numbers, or 256 MiB


def refit_key(judged: FitKey) -> FitKey:
    return judged._replace(fold=judged.fold + 1)


@dataclass(frozen=True)
class ModelStore:
    folder: RunFolder
    manifest: Manifest
    fits: Sequence[FitKey]
    """Every fit of the run."""
    metric: Metric
    cells: Mapping[str, Any]
    """The cells that the user has named. No others of their own are ever imported."""
    refits: Sequence[FitKey] = ()
    """These fits of the last fold were fitted again on all the data, and are filed under the next fold."""

    @cached_property
    def preparation(self) -> AnyPreparation:
        return self.folder.read_preparation(self.manifest)

    @cached_property
    def _refitted_preparation(self) -> AnyPreparation:
        return self.folder.read_preparation(self.manifest, refitted=True)

    def preparation_of(self, model: SavedModel[nn.Module]) -> AnyPreparation:
        return self._refitted_preparation if model.refitted else self.preparation

    def load(self, name: str, seed: int | None = None, *, refit: bool = True) -> SavedModel[nn.Module]:
        """Load a model, as it was refitted if it was and `refit` allows that."""
        key = self.choose(name, seed)
        refitted = refit and refit_key(key) in self.refits
        with distrusting(self.folder.path):
            return self._rebuild(refit_key(key) if refitted else key, refitted)

    def choose(self, name: str, seed: int | None = None) -> FitKey:
        """Find a model's fit with the given seed, or else with the one that did best on validation data."""
        if self.folder.read_manifest() != self.manifest:
            raise InputError(f"Another run has replaced this one in {self.folder.path}. Load it again.")
        last = max(key.fold for key in self.fits)
        names = {key.name.casefold(): key.name for key in self.fits}
        if name.casefold() not in names:
            raise InputError(f"The run has no model {name!r}. It has {', '.join(names.values())}.")
        name = names[name.casefold()]
        keys = [key for key in self.fits if key.name == name and key.fold == last]
        wanted = [key for key in dict.fromkeys(keys) if seed is None or key.seed in (seed, None)]
        if not wanted:
            seeds = ", ".join(str(key.seed) for key in keys)
            raise InputError(f"The run keeps {name} with the seeds {seeds}, not {seed}.")
        fits = [self.folder.read_fit(key)[0] for key in wanted]
        usable = [fit for fit in fits if fit.outcome]
        if not usable:
            raise InputError(f"The training of {name} diverged, so choose another with --model.")
        with distrusting(self.folder.path):
            return FitKey.of(min(usable, key=self._validation_loss))

    def _validation_loss(self, fit: Fit) -> float:
        assert fit.outcome is not None
        return self.metric.loss(fit.outcome.validation[self.metric.key])

    def members(self, blend: Fit) -> list[FitKey]:
        """List the fits that a blend is made of."""
        assert blend.outcome is not None
        if len(blend.outcome.members) != len(set(blend.outcome.members)):
            raise ValueError("a blend names a member twice")
        return [FitKey(name, blend.fold, seed) for name, seed in blend.outcome.members]

    def _rebuild(self, key: FitKey, refitted: bool, *, in_blend: bool = False) -> SavedModel[nn.Module]:
        fit, state = self.folder.read_fit(key)
        assert fit.outcome is not None
        if in_blend and fit.kind == "blend":
            raise ValueError(f"{fit.name} is a blend within a blend")
        members = self.members(fit) if fit.kind == "blend" else []
        preparation = self._refitted_preparation if refitted else self.preparation
        model = SavedModel(
            name=fit.name,
            kind=fit.kind,
            seed=fit.seed,
            fitted=fit.outcome.fitted,
            network=self._network(fit, state, preparation) if fit.kind == "cell" else None,
            members=tuple(self._rebuild(member, refitted, in_blend=True) for member in members),
            refitted=refitted,
        )
        check_shapes(model.fitted, preparation.shapes_of(model.name))
        return model

    def settings_of(self, fit: Fit) -> Settings:
        """Give the settings that a cell was trained with."""
        return self.manifest.settings.from_dict(self.manifest.settings.to_dict() | fit.settings)

    def _network(self, fit: Fit, state: Arrays, preparation: AnyPreparation) -> nn.Module:
        """Build a cell's model only if the stored weights can fill it, so that no stored size is trusted."""
        preparation = replace(preparation, settings=self.settings_of(fit))
        cell, hidden = self.cell(fit.name), fit.hidden or 0
        misfit = f"The saved weights do not fit the cell {fit.name}."
        room = sum(array.size for array in state.values())
        planned = outline(lambda: preparation.build(cell, hidden))
        if planned is None and fit.name in self.cells:  # A user's cell is then taken to be like a GRU.
            planned = outline(lambda: preparation.build(preparation.load_cell("gru"), hidden))
            room += _ALLOWANCE
        if planned is None or stored_numbers(planned) > room:
            raise InputError(f"{misfit} The sizes in {self.folder.path} call for other weights.")
        with torch.random.fork_rng(devices=[]):
            network: nn.Module = preparation.build(cell, hidden).eval()
        try:
            network.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
        except RuntimeError as error:
            raise InputError(f"{misfit} {error}") from error
        return network

    def cell(self, name: str) -> Any:
        if name in self.cells:
            return self.cells[name]
        if name in self.manifest.own_cells:
            raise InputError(
                f"{name} is a cell of your own, and opening a run never imports code. "
                f"Name it again with --cells FILE.py:{name}, or in Python with cells=[{name}]."
            )
        return self.preparation.load_cell(name)
