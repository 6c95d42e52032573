"""A comparison from end to end: read, check, fit what is missing, judge, report."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from backthrough.compare.cores import side_by_side, threads_for_a_fit
from backthrough.compare.dispatch import check_cluster, run_fits, run_refits
from backthrough.compare.fitter import BLEND, Fitter
from backthrough.compare.progress import Progress, announce_refit, follow, introduce, waiting
from backthrough.compare.request import Request, read_request
from backthrough.compare.search import Space, run_search
from backthrough.compare.sizes import SMALLER, check_memory, hidden_sizes
from backthrough.compare.summary import chosen_models, summarise
from backthrough.console import plain_console, say
from backthrough.errors import InputError
from backthrough.figures import load_page
from backthrough.memory import refusing_exhaustion
from backthrough.report import redraw
from backthrough.runs import FitKey, Manifest, Run, RunFolder
from backthrough.runs.files import distrusting
from backthrough.runs.models import ModelStore
from backthrough.runs.refit import Refitter, refit_models
from backthrough.tasks import Arrays, Fit, task_class
from backthrough.training.repeatable import isolated
from backthrough.version import __version__


@refusing_exhaustion("The comparison", SMALLER)
def compare(task: str, data: Any, options: Mapping[str, Any], *, stderr: bool = True) -> Run:
    """Run, resume or reprint a comparison. The folder is not touched until all else has been checked."""
    request = read_request(task, data, options)
    folder, execution = request.folder, request.execution
    console = plain_console(stderr=stderr, quiet=execution.quiet)
    folder.check_free()
    manifest = None
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    absent = path is not None and not (path.is_file() or (path.is_dir() and request.settings.folder_suffixes))
    if folder.holds_a_run() and not execution.overwrite and not absent:
        manifest = Manifest.describe(task, data, request.settings, request.cells, request.searched)
        with folder.writing():
            folder.check_same(manifest)
            if _is_finished(folder):
                return _reprint(request, console)

    with waiting(console, "Reading the data and compiling the cells"):
        fitter, space = _prepare(task, data, request)
    execution = side_by_side(fitter, execution)
    request = replace(request, execution=execution)
    introduce(console, fitter.task.title(), fitter.task.notes)
    manifest = manifest or Manifest.describe(task, data, request.settings, request.cells, request.searched)
    manifest = replace(manifest, settings=fitter.fold(fitter.last_fold).settings)
    with folder.writing():
        resumed = folder.holds_a_run() and not execution.overwrite
        if resumed:
            _check_resumable(folder, manifest)
        else:
            folder.start(manifest)
        started = time.perf_counter()
        with isolated(threads_for_a_fit(execution) * (execution.jobs or 1)):
            follow(console, fitter.task.groundwork(execution.device if execution.cluster is None else "cpu"))
        fitter.groundwork_seconds = time.perf_counter() - started
        using_fits = partial(distrusting, folder.path) if resumed else nullcontext
        folder.write_preparation(fitter.fold(fitter.last_fold).preparation)
        search = None
        if space is not None:
            search = run_search(fitter, space, folder, execution, console)
            fitter.tuned = search.winners()
        _fit_missing(fitter, request, console, using_fits)
        with using_fits():
            refits = _refit_chosen(fitter, request, console)
        with waiting(console, "Writing the report"), using_fits():
            folder.write_results(summarise(fitter, folder, manifest.data, *refits, search=search))
    return Run(folder, request.cells)


def _prepare(task: str, data: Any, request: Request) -> tuple[Fitter, Space | None]:
    fitter = Fitter(task_class(task)(data, request.settings), request.cells, request.execution.device)
    for name in request.cells:
        if name.casefold() in (*fitter.task.baselines, BLEND):
            raise InputError(f"The name {name} belongs to another model of the run. Rename your cell.")
    fitter.hidden = hidden_sizes(fitter.fold(0).preparation, request.cells, request.settings)
    space = (
        Space.of(request.searched, fitter.fold(0).preparation, request.cells) if request.searched else None
    )
    execution = request.execution
    if execution.device == "cpu" and execution.cluster is None:
        largest = space.largest(fitter.hidden) if space else fitter.hidden
        check_memory(fitter.fold(0).preparation, request.cells, largest)
    # The cluster's device need not exist here.
    local = fitter if execution.cluster is None else replace(fitter, device="cpu")
    threads = threads_for_a_fit(execution)
    for name in request.cells:
        local.rehearse(local.trial(FitKey(name, 0, None), threads), threads)
    if execution.cluster is not None:
        check_cluster(execution.cluster)
    return fitter, space


def _refit_chosen(fitter: Fitter, request: Request, console: Console) -> tuple[list[FitKey], str]:
    """Fit the chosen model and the best cell on all the data."""
    folder, execution, task = request.folder, request.execution, fitter.task
    if not task.settings.refit:
        return [], ""
    try:
        refit, store = task.refit(fitter.fold(fitter.last_fold).preparation), _store(fitter, folder)
    except InputError as error:  # All the data may pass a limit that its training part kept.
        return (
            [],
            f"`predict` uses the models that were judged, as none can be fitted on all the data. {error}",
        )
    refitter = Refitter(store, refit, execution.device if execution.cluster is None else "cpu")

    def make(keys: list[FitKey]) -> Iterator[tuple[Fit, Arrays]]:
        with closing(run_refits(refitter, keys, execution)) as finished:
            for fit, state in finished:
                yield fit, state
                if not refit.preparation.has_nothing_to_fit(fit.name):
                    announce_refit(console, fit)

    with waiting(console, "Fitting the chosen models on all the data"):
        return refit_models(refitter, chosen_models(fitter, folder), make)


def _store(fitter: Fitter, folder: RunFolder) -> ModelStore:
    here = RunFolder(folder.path.absolute())  # A worker may have been started in another directory.
    return ModelStore(here, folder.read_manifest(), fitter.plan(), fitter.task.metrics[0], fitter.cells)


def _is_finished(folder: RunFolder) -> bool:
    if not (folder.results.exists() and folder.has_preparation()):
        return False
    results = folder.read_results()
    refits = results.get("refits", [])
    if not all(folder.has_fit(FitKey(*key)) for key in results["fits"] + refits):
        return False
    if refits and not folder.has_preparation(refitted=True):
        return False
    try:
        load_page(folder.path)
    except InputError:  # the figures can be made again from the fits
        return False
    return True


def _reprint(request: Request, console: Console) -> Run:
    folder = request.folder
    run = Run(folder, request.cells)
    folder.read_preparation(folder.read_manifest())
    _check_intact(folder, [FitKey(*key) for key in run.results["fits"] + run.results.get("refits", [])])
    if run.results.get("refits"):
        folder.read_preparation(folder.read_manifest(), refitted=True)
    with distrusting(folder.path):
        redraw(folder.path)
    introduce(console, run.results["title"], run.results["notes"])
    version = folder.read_manifest().versions.get("backthrough")
    maker = "" if version == __version__ else f", as Backthrough {version} made and judged it"
    say(console, f"{folder.path} already holds this comparison{maker}. --overwrite fits it again.")
    return run


def _check_intact(folder: RunFolder, keys: Sequence[FitKey]) -> None:
    for key in keys:
        folder.read_fit(key)


def _check_tuned(fitter: Fitter, folder: RunFolder, keys: Sequence[FitKey]) -> None:
    """Refuse fits of other settings than the winner's, as a search that is made again may choose otherwise."""
    for key in keys:
        chosen = fitter.tuned.get((key.name, key.fold))
        if chosen and not chosen.items() <= folder.read_fit(key)[0].settings.items():
            raise InputError(
                f"The fits of {key.name} in {folder.path} were made with other settings than its search now "
                "chooses. Give --overwrite to make the run again."
            )


def _check_resumable(folder: RunFolder, manifest: Manifest) -> None:
    folder.check_same(manifest)
    if (version := folder.read_manifest().versions.get("backthrough")) != __version__:
        raise InputError(
            f"Backthrough {version} began the run in {folder.path}, and its fits cannot fairly be set "
            f"beside those of {__version__}. Finish it with that version, or give --overwrite."
        )
    # The same command can resolve to other settings, such as a newer revision of an encoder.
    begun = folder.read_manifest()
    if changes := replace(begun, given=begun.settings).changes(replace(manifest, given=manifest.settings)):
        raise InputError(
            f"The run in {folder.path} cannot be resumed, as a default has moved since it began: "
            f"{'; '.join(changes)}. Give another --out, or --overwrite to replace it."
        )


def _fit_missing(
    fitter: Fitter, request: Request, console: Console, using_fits: Callable[[], AbstractContextManager[None]]
) -> None:
    folder, plan = request.folder, fitter.plan()
    done = [key for key in plan if folder.has_fit(key)]
    _check_intact(folder, done)
    _check_tuned(fitter, folder, done)
    if done:
        say(console, f"Resuming {folder.path}: {len(done)} of {len(plan)} fits are finished.")
    missing = [key for key in plan if key not in done]
    blends = [key for key in missing if key.name == BLEND]
    others = [key for key in missing if key.name != BLEND]
    if (request.execution.jobs or 1) > 1:  # The short fits fill the time in which the last cells end.
        others.sort(key=lambda key: (key.fold, key.name not in fitter.cells))
    progress = Progress(console, fitter, others)

    def blend_what_is_ready() -> None:
        for key in blends.copy():
            members = fitter.members(key, plan)
            if all(map(folder.has_fit, members)):
                fits = [folder.read_fit(member)[0] for member in members]
                with using_fits():
                    blend = fitter.blend(
                        key, threads_for_a_fit(request.execution), fits, _store(fitter, folder)
                    )
                folder.write_fit(blend, {})
                progress.finished(blend)
                blends.remove(key)

    with progress, closing(run_fits(fitter, others, request.execution, progress)) as fits:
        blend_what_is_ready()
        for fit, state in fits:
            folder.write_fit(fit, state)
            progress.finished(fit)
            blend_what_is_ready()
