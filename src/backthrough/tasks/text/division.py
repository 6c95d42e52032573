"""Texts are divided by the common rule, and every part must be able to teach or judge the categories."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import regex

from backthrough.errors import InputError
from backthrough.settings.text import DEFAULT_FOLDS, TextSettings
from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.copies import numbered
from backthrough.tasks.shared.division import Cases, Division, Need, divide
from backthrough.tasks.shared.groups import numbers_of
from backthrough.tasks.shared.splits import Split
from backthrough.tasks.shared.words.splitting import normalise
from backthrough.tasks.text.corpus import Corpus
from backthrough.wording import listed, quoted

_SLIGHT = regex.compile(r"[\s\p{P}]+")
_REMEDY = "Each fold needs texts with and without a category, so leave such a one out with --ignore"


def divide_texts(corpus: Corpus, settings: TextSettings, notes: list[str]) -> tuple[Corpus, Division]:
    """Divide the texts. The corpus comes back with any groups that were found."""
    names = list(map(quoted, corpus.categories))
    cases = Cases(
        noun="text",
        strata=corpus.codes,
        content=wordings(corpus.texts),
        columns=corpus.others,
        parts=corpus.parts,
        usable=np.asarray(np.isfinite(corpus.targets).any(1)),
        needs=[
            Need(names, corpus.codes, "rare", "in", _REMEDY),
            Need(names, corpus.absent, "common", "absent from", _REMEDY),
        ],
    )
    division = divide(cases, settings, notes, folds=settings.folds, usual=DEFAULT_FOLDS)
    if corpus.parts is not None:
        _check_parts(corpus, division.splits[0], notes)
    if (group := division.group) is not None and not corpus.grouped:
        places = corpus.places.copy()
        places.insert(1, group.name, group, allow_duplicates=True)
        columns = corpus.columns | {"group": str(group.name)}
        corpus = replace(corpus, groups=numbers_of(group), columns=columns, places=places)
    return corpus, division


def wordings(texts: Sequence[str]) -> Indices:
    """Give texts one number if they differ only in case, spacing or punctuation. An empty one is no copy."""
    plain = (normalise(text).strip() for text in texts)
    return numbered(
        np.array([_SLIGHT.sub("", text) or text or row for row, text in enumerate(plain)], object)
    )


def _check_parts(corpus: Corpus, split: Split, notes: list[str]) -> None:
    def one_sided(rows: Indices) -> str:
        both = corpus.codes[rows].any(0) & corpus.absent[rows].any(0)
        return listed(quoted(corpus.categories[at]) for at in np.flatnonzero(~both))

    if names := one_sided(split.train):
        raise InputError(
            f"Too rare or too common to learn, being in none or all of the training texts: {names}. "
            "Leave that out with --ignore."
        )
    for rows, part, effect in (
        (split.validation, "validation", "no threshold can be tuned"),
        (split.test, "test", "some scores are undefined"),
    ):
        if not corpus.codes[rows].any():
            raise InputError(f"No {part} text has any category. Check that those rows have been coded.")
        if names := one_sided(rows):
            notes.append(f"In none or all of the {part} texts, so that {effect}: {names}.")
