"""A document of an older format becomes one of today's as it is read. Nothing else asks for the format.

The folder itself is never rewritten, and `format` goes on saying what wrote it. A step serves the documents up to a
format, and the steps run in the order in which they stand here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from backthrough.runs.files import FORMAT, read_document
from backthrough.settings import cell_name
from backthrough.tasks import Arrays

Part = Literal["settings", "preparation", "fit", "results"]


@dataclass
class Stored:
    """A step changes this in place. The arrays of a fit have names such as `fitted/bias`."""

    path: Path
    document: dict[str, Any]
    arrays: Arrays
    manifest: dict[str, Any]  # This is the run's `settings.json` as it is stored.

    def nest(self, field: str, *names: str) -> None:
        """Move some of a preparation's values, and all of its arrays, into one of its fields."""
        values = self.document["values"]
        values[field] = {name: values.pop(name) for name in names if name in values}
        self.arrays = {f"{field}.{name}": array for name, array in self.arrays.items()}


Step = Callable[[Stored], None]
_STEPS: list[tuple[int, Part, str | None, Step]] = []


def migrate(part: Part, stored: Stored) -> None:
    written_in, its_task = stored.document["format"], stored.manifest["task"]
    for last_format, served, task, step in _STEPS:
        if written_in <= last_format and served == part and task in (None, its_task):
            step(stored)


def _step(last_format: int, part: Part, task: str | None = None) -> Callable[[Step], None]:
    assert last_format < FORMAT
    return lambda step: _STEPS.append((last_format, part, task, step))


@_step(1, "settings")
def _settings_were_only_those_given(stored: Stored) -> None:
    stored.document["given"] = dict(stored.document["settings"])


@_step(1, "fit", "text")
def _a_blend_was_of_its_seeds_cells(stored: Stored) -> None:
    fit = stored.document
    if fit["kind"] == "blend" and fit["outcome"]:
        ending = stored.path.name.removeprefix("blend")
        cells = map(cell_name, stored.manifest["settings"]["cells"])
        sound = [cell for cell in cells if read_document(stored.path.with_name(cell + ending))["outcome"]]
        fit["outcome"]["members"] = [(cell, fit["seed"]) for cell in sound]


@_step(1, "fit", "text")
def _tfidf_had_no_character_grams(stored: Stored) -> None:
    if "fitted/terms" in stored.arrays:
        stored.arrays["fitted/grams"] = np.frombuffer(b"[]", np.uint8)


@_step(1, "preparation", "series")
def _series_had_other_arithmetic(stored: Stored) -> None:
    stored.document["legacy"] = True


@_step(2, "settings", "text")
def _thresholds_were_for_f1(stored: Stored) -> None:
    settings = stored.document["settings"]
    if all(settings.get(name) is None for name in ("threshold", "sensitivity", "specificity")):
        settings["threshold"] = "f1"


@_step(2, "settings", "text")
def _the_length_had_one_default(stored: Stored) -> None:
    if stored.document["given"]["max_tokens"] == 400:
        stored.document["given"]["max_tokens"] = None


@_step(2, "settings", "series")
def _the_loss_had_one_default(stored: Stored) -> None:
    if stored.document["given"]["loss"] == "huber":
        stored.document["given"]["loss"] = None


@_step(2, "preparation", "series")
def _series_arrays_lay_flat(stored: Stored) -> None:
    stored.nest("scaling")


@_step(2, "fit", "series")
def _ets_had_one_candidate(stored: Stored) -> None:
    if (logged := stored.arrays.get("fitted/logged")) is not None:
        stored.arrays["fitted/smoothing"] = stored.arrays["fitted/smoothing"][:, None]
        stored.arrays["fitted/logged"], stored.arrays["fitted/power"] = logged[:, None], np.ones(())
        stored.arrays["fitted/seasonal"] = np.full((len(logged), 1), stored.arrays["fitted/seasonal"])


@_step(2, "fit", "series")
def _a_width_was_only_a_line(stored: Stored) -> None:
    if (line := stored.arrays.get("fitted/width_line")) is not None:
        stored.arrays["fitted/width_mix"] = np.ones_like(line[:1])


@_step(2, "preparation", "text")
def _a_reader_lay_flat(stored: Stored) -> None:
    stored.nest("reader", "tokens", "learned", "tokenizer")
    if encoder := stored.document["values"].get("encoder"):
        stored.document["values"]["reader"] = encoder | {"older_keys": False}


@_step(2, "preparation", "trees")
def _a_target_and_vectors_lay_flat(stored: Stored) -> None:
    values = stored.document["values"]
    values["target"] = values.get("numbers") or {"names": values["classes"]}
    if "tokens" in values:
        stored.nest("pretrained", "tokens", "tokenizer")
        stored.nest("vectors", "pretrained")


@_step(2, "preparation", "events")
def _what_was_learned_lay_flat(stored: Stored) -> None:
    stored.nest("learned", *stored.document["values"])


@_step(2, "preparation", "sequences")
def _a_layout_lay_flat(stored: Stored) -> None:
    numbers = {"usual_gap": stored.arrays.pop("usual_gap").item(), "timed": stored.arrays.pop("timed").item()}
    stored.document["values"] = {"layout": stored.document["values"], **numbers}
    stored.nest("scaling", *numbers)


@_step(2, "fit", "sequences")
def _an_interval_was_called_misses(stored: Stored) -> None:
    if "fitted/misses" in stored.arrays:
        stored.arrays["fitted/interval"] = stored.arrays.pop("fitted/misses")
