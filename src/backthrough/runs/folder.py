"""Where things are in a run folder, and who may write there."""

import errno
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import filelock
import msgspec

from backthrough.errors import InputError
from backthrough.files import DRAFTS, check_plain, read_plain
from backthrough.runs.codec import decode, encode
from backthrough.runs.files import (
    FORMAT,
    REMEDY,
    SIGNATURE,
    arrays_path,
    distrusting,
    read_arrays,
    read_document,
    write_document,
)
from backthrough.runs.manifest import Manifest
from backthrough.runs.migrate import Part, Stored, migrate
from backthrough.runs.results import FitKey, ModelName, check_results
from backthrough.stats import Score
from backthrough.tasks import AnyPreparation, Arrays, Fit, Outcome, task_class

_LOCK = ".lock"
# What a run writes besides its settings, in the order in which `--overwrite` deletes it.
_PRODUCTS = (
    "results.json",
    "report.html",
    "preparation.json",
    "preparation.safetensors",
    "refit.json",
    "refit.safetensors",
    "models/*.fold*.json",
    "models/*.fold*.safetensors",
    "models/.*.partial",
    "figures/index.json",
    "figures/*.csv",
    "export/*.onnx",
)


class RunFolder:
    """A run on disk. It touches only its own names, so other files in the folder are safe."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.settings = self.path / "settings.json"
        self.preparation = self.path / "preparation.json"
        self.refit = self.path / "refit.json"
        self.results = self.path / "results.json"
        self.report = self.path / "report.html"
        self.models = self.path / "models"
        self.exports = self.path / "export"

    def check_no_links(self, *outputs: Path) -> None:
        """Refuse a link under any of a run's names, or on the way from this folder to one of `outputs`."""
        for pattern in (self.settings.name, _LOCK, *_PRODUCTS):
            parent, _, name = pattern.rpartition("/")
            check_plain(self.path / (parent or name))
            for path in (self.path / parent).glob(name) if parent else ():
                check_plain(path)
        root = Path(os.path.realpath(self.path))
        for output in outputs:
            for step in (output.absolute(), *output.absolute().parents):
                if Path(os.path.realpath(step.parent)).is_relative_to(root):
                    check_plain(step)

    def holds_a_run(self) -> bool:
        """Whether any of the documents here is ours, so that one damaged file does not hide a run."""
        self.check_no_links()
        documents = (self.settings, self.preparation, self.results, *self.models.glob("*.fold*.json"))
        mark = f'"written_by": "{SIGNATURE}'.encode()
        return any(path.is_file() and mark in read_plain(path) for path in documents)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder against other processes. The system drops the lock if this one dies."""
        self.check_no_links()
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(
                f"Another process is working in {self.path}. Wait for it, or give another --out."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot write to the folder {self.path}: {error.strerror}.") from error
        try:
            for parent in (self.path, self.models, self.path / "figures"):
                for draft in parent.glob(DRAFTS):
                    draft.unlink()
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Finished fits are kept: "
                "make room, and repeat the command without --overwrite to resume."
            ) from error
        finally:
            lock.release()

    def check_free(self) -> None:
        """Refuse a folder in which a run would replace files that are not a run's."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. --out names a folder.")
        names = dict.fromkeys([self.settings.name, *(pattern.partition("/")[0] for pattern in _PRODUCTS)])
        taken = [name for name in names if (self.path / name).exists()]
        if taken and not self.holds_a_run():
            raise InputError(
                f"{self.path} is not a run folder, and already has {', '.join(taken)}. Give another --out."
            )

    def check_same(self, manifest: Manifest) -> None:
        """Refuse to go on with a run that was made from anything else."""
        if changes := self.read_manifest().changes(manifest):
            raise InputError(
                f"{self.path} holds a different run: {'; '.join(changes)}. "
                "Give another --out, or --overwrite to replace it."
            )

    def start(self, manifest: Manifest) -> None:
        """Clear away any earlier run. Its settings go last, so its fits never pass for new ones."""
        for pattern in _PRODUCTS:
            for path in self.path.glob(pattern):
                path.unlink()
        write_document(self.settings, manifest.to_dict())

    def read_manifest(self) -> Manifest:
        remedy = "Nothing else says what the run was made from, so make it again with --overwrite."
        with distrusting(self.settings):
            return Manifest.from_dict(self._read("settings", self.settings, remedy)[0])

    def write_results(self, results: Mapping[str, Any]) -> None:
        """The last write of a run: it is finished once this file exists."""
        write_document(self.results, results)

    def read_results(self) -> dict[str, Any]:
        with distrusting(self.results):
            check_results(results := self._read("results", self.results)[0])
        return results

    def write_preparation(self, preparation: AnyPreparation, *, refitted: bool = False) -> None:
        values, arrays = encode(preparation, without="settings")
        write_document(self.refit if refitted else self.preparation, {"values": values}, arrays)

    def read_preparation(self, manifest: Manifest, *, refitted: bool = False) -> AnyPreparation:
        path = self.refit if refitted else self.preparation
        with distrusting(path):
            document, arrays = self._read("preparation", path)
            kind = task_class(manifest.task).preparation_class.stored_as(document["values"])
            if document.get("legacy"):
                from backthrough.runs.legacy.series import Format1Preparation as kind
            preparation: AnyPreparation = decode(kind, document["values"], arrays, settings=manifest.settings)
            preparation.check()
        return preparation

    def has_preparation(self, *, refitted: bool = False) -> bool:
        return _has_both(self.refit if refitted else self.preparation)

    def has_fit(self, key: FitKey) -> bool:
        return _has_both(self._fit_path(key))

    def write_fit(self, fit: Fit, state: Arrays) -> None:
        """Store a finished fit, and its network's `state_dict` if it has one to keep."""
        groups = {"weights": state}
        scores: dict[str, object] | None = None
        if outcome := fit.outcome:
            groups |= {"arrays": outcome.arrays, "fitted": outcome.fitted}
            score = outcome.score and asdict(outcome.score)
            scores = {"validation": outcome.validation, "test": outcome.test, "score": score}
            scores["members"] = outcome.members
        values = {**vars(fit), "outcome": scores, "history": asdict(fit.history)}
        arrays = {f"{group}/{name}": a for group, named in groups.items() for name, a in named.items()}
        self.models.mkdir(exist_ok=True)
        path = self._fit_path(FitKey.of(fit))
        path.unlink(missing_ok=True)  # else a kill could pair the old document with new arrays
        write_document(path, values, arrays)

    def read_fit(self, key: FitKey) -> tuple[Fit, Arrays]:
        """The inverse of `write_fit`."""
        path = self._fit_path(key)
        with distrusting(path):
            values, arrays = self._read("fit", path)
            groups: dict[str, Arrays] = {"weights": {}, "arrays": {}, "fitted": {}}
            for full_name, array in sorted(arrays.items()):
                group, _, name = full_name.partition("/")
                groups[group][name] = array
            fit = msgspec.convert(values | key._asdict() | {"outcome": None}, Fit)
            if values["outcome"] is not None:
                fit = replace(fit, outcome=_outcome(values["outcome"], groups["arrays"], groups["fitted"]))
        return fit, groups["weights"]

    def _read(self, part: Part, path: Path, remedy: str = REMEDY) -> tuple[dict[str, Any], Arrays]:
        """Read a document and its arrays in today's format."""
        document = read_document(path, remedy)
        arrays = read_arrays(path, document) if part in ("preparation", "fit") else {}
        if document["format"] == FORMAT:
            return document, arrays
        migrate(part, stored := Stored(path, document, arrays, read_document(self.settings)))
        return stored.document, stored.arrays

    def _fit_path(self, key: FitKey) -> Path:
        seed = "" if key.seed is None else f".seed{key.seed}"
        return self.models / f"{msgspec.convert(key.name, ModelName)}.fold{key.fold}{seed}.json"


def _has_both(document: Path) -> bool:
    return document.exists() and arrays_path(document).exists()


def _score(values: Mapping[str, Any]) -> Score:
    without = [*map(_number, values["without"])]
    return Score(_number(values["value"]), without, values["fold"], bool(values.get("rolling")))


def _outcome(values: Mapping[str, Any], arrays: Arrays, fitted: Arrays) -> Outcome:
    score = values["score"]
    return Outcome(
        validation={key: _number(value) for key, value in values["validation"].items()},
        test={key: _number(value) for key, value in values["test"].items()},
        score=score and _score(score),
        arrays=arrays,
        fitted=fitted,
        members=msgspec.convert(values.get("members", ()), tuple[tuple[ModelName, int | None], ...]),
    )


def _number(value: float | None) -> float:
    return math.nan if value is None else float(value)
