"""An update copies a run into a new folder, and refits its chosen models there on newer data."""

import itertools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from backthrough.errors import InputError
from backthrough.figures import Section, load_page, save_page
from backthrough.report import redraw
from backthrough.runs.checksums import data_checksum
from backthrough.runs.files import distrusting
from backthrough.runs.folder import RunFolder
from backthrough.runs.manifest import UPDATE
from backthrough.runs.models import ModelStore
from backthrough.runs.refit import Refitter, refit_models
from backthrough.settings import UpdateOptions

SECTION = "How the newer data was read"


def update(old: ModelStore, data: Any, options: UpdateOptions) -> RunFolder:
    """Write the new folder. The scores and the verdict stay those of the comparison."""
    source, results = old.folder, old.folder.read_results()
    folder = RunFolder(options.out or _default_folder(source.path))
    if folder.path.resolve() == source.path.resolve():
        raise InputError("An update never changes the run that it starts from. Give another --out.")
    folder.check_free()
    if folder.holds_a_run() and not options.overwrite:
        raise InputError(
            f"{folder.path} already holds a run. Give another --out, or --overwrite to replace it."
        )
    names = results["best"], results["best_cell"]
    with distrusting(source.path):
        refit = old.preparation.refit_to(
            data, options, [old.load(name, refit=False) for name in names if name]
        )
        page = load_page(source.path)
    data_name = Path(data).name if isinstance(data, str | os.PathLike) else type(data).__name__

    with folder.writing(), distrusting(source.path):
        folder.start(replace(old.manifest, checksums=old.manifest.checksums | {UPDATE: data_checksum(data)}))
        folder.write_preparation(old.preparation)
        for key in dict.fromkeys(old.fits):
            folder.write_fit(*source.read_fit(key))
        store = replace(old, folder=folder, manifest=folder.read_manifest(), refits=())
        threads = options.threads or torch.get_num_threads()
        refitter = Refitter(store, refit)
        refits, handover = refit_models(
            refitter, names, lambda keys: (refitter.fit(k, threads) for k in keys)
        )
        handover = f"This is an update with {data_name}, and the scores are still those of the comparison. {handover}"

        def kept(sentences: Any) -> list[str]:
            return [each for each in sentences if each != results.get("handover")]

        sections = [
            *(each for each in page.sections if each.title != SECTION),
            Section(title=SECTION, items=refit.notes),
        ]
        findings = [*kept(page.findings), handover]
        save_page(
            replace(page, verdict=kept(page.verdict), findings=findings, sections=sections), folder.path
        )
        redraw(folder.path)
        changes = {
            "findings": [*kept(results["findings"]), handover],
            "handover": handover,
            "update_notes": refit.notes,
        }
        folder.write_results(
            {k: v for k, v in results.items() if k != "format"} | changes | {"refits": refits}
        )
    return folder


def _default_folder(source: Path) -> Path:
    """Name the first free folder after the run's: `sales` gives `sales-update-1`, and that `sales-update-2`."""
    stem = re.sub(r"-update-\d+$", "", source.name)
    return next(
        path for n in itertools.count(1) if not (path := source.with_name(f"{stem}-update-{n}")).exists()
    )
