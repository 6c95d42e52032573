"""Texts are divided so that neither a group nor a copy of a text lies on both sides of a test."""

from dataclasses import replace

import numpy as np

from backthrough.errors import InputError
from backthrough.tasks.shared.splits import Division, Split, hold_out
from backthrough.tasks.text.copies import join_groups, without_copies, wordings
from backthrough.tasks.text.corpus import Corpus
from backthrough.wording import counted

LEAK = (
    "Most training texts are copies of test texts, too many to leave out, so the scores flatter every model."
)


class TextDivision(Division):
    def __init__(self, corpus: Corpus, folds: int, notes: list[str]) -> None:
        self._wording, self._taught = wordings(corpus.texts), np.asarray(np.isfinite(corpus.targets).any(1))
        copies = len(corpus.texts) - int(self._wording.max()) - 1
        self.blocks = self._wording
        if corpus.grouped:
            self.blocks = join_groups(corpus.groups, self._wording, len(corpus.texts) // (2 * folds))
        try:
            super().__init__(replace(corpus, groups=self.blocks), folds, notes)
        except InputError as error:
            if self.blocks.max() < corpus.groups.max():
                raise InputError(f"{error} Texts with the same words count as one here.") from None
            raise
        self.cases, self._dealt = corpus, self.cases
        self._purges = self.leaks = False
        if copies:
            notes.append(self._settle_copies(copies))

    def _settle_copies(self, copies: int) -> str:
        """Decide what becomes of the copies that blocks could not hold together, and say so."""
        opening = f"Found {counted(copies, 'text')} with the same words as an earlier one."
        splits = [self.split(index) for index in range(len(self.tests))]
        pairs = [
            (len(a), len(b))
            for each in splits
            for a, b in zip(each, without_copies(each, self._wording), strict=True)
        ]
        if all(before == after for before, after in pairs):
            return f"{opening} Copies of a text are in one {'part' if self.given else 'fold'}."
        self._purges = all(after > before / 4 for before, after in pairs)
        if not self._purges:
            self.leaks = True
            return f"{opening} {LEAK}"
        most = max(
            sum(map(len, each)) - sum(map(len, without_copies(each, self._wording))) for each in splits
        )
        return (
            f"{opening} Left {'' if self.given else 'up to '}{counted(most, 'copy', 'copies')} of test texts out of "
            "training and validation."
        )

    def split(self, index: int) -> Split:
        """Return a fold's parts. A text with no known code, such as an empty one, is only ever tested."""
        test = self.tests[index] if index < len(self.tests) else np.empty(0, np.intp)
        parts = self.given or hold_out(self._dealt, np.setdiff1d(np.arange(len(self.blocks)), test), test)
        train, held, _ = without_copies(parts, self._wording) if self._purges else parts
        if not (self._taught[train].any() and self._taught[held].any()):
            raise InputError(
                "Too few texts have words and codes to spare some for validation. Is --text right?"
            )
        return Split(train[self._taught[train]], held[self._taught[held]], parts.test)
