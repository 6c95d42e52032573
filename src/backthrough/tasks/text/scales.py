"""Scales: sums of categories, such as Heckhausen's hope of success and fear of failure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backthrough.errors import InputError
from backthrough.tables.lookup import fold, match_column
from backthrough.tasks.shared.arrays import Codes
from backthrough.wording import listed, quoted

HECKHAUSEN = "heckhausen"
SUCCESS = ("NS", "IS", "ES", "P", "A+")
FAILURE = ("NF", "IF", "EF", "C", "A-", "F")
THEMES = ("ST", "FT")

# SPSS and R allow no sign in a name.
_SIGNS = {"A+": r"a[ .]?(\+|p|pos|plus)", "A-": r"a[ .]?([-–−]|m|n|neg|minus)"}


@dataclass(frozen=True)
class Scale:
    """The sum over `members`, which are positions among the categories.

    With a `theme`, a text gets one more point if it has any of `needs` and none of `bars`.
    """

    name: str
    members: list[int]
    theme: str | None = None
    needs: Sequence[int] = ()
    bars: Sequence[int] = ()

    def has_theme(self, codes: NDArray[Any]) -> NDArray[Any]:
        """Give 0 or 1 from codes, and from probabilities the theme's own, as if categories were independent."""
        lacks = 1 - codes
        return np.asarray((1 - lacks[:, list(self.needs)].prod(1)) * lacks[:, list(self.bars)].prod(1))

    def score(self, codes: NDArray[Any]) -> NDArray[Any]:
        """Give each text's points, or those to expect. Themes are settled before any sum over a person."""
        return np.asarray(codes[:, self.members].sum(1) + self.has_theme(codes))

    def is_known(self, known: Codes) -> Codes:
        """Mark the texts whose points depend on no unknown code."""
        return np.asarray(known[:, [*self.members, *self.needs, *self.bars]].all(1))


def read_scales(specs: Sequence[str], categories: Sequence[str]) -> list[Scale]:
    """The scales of `--scales`."""
    scales: list[Scale] = []
    for spec in specs:
        scales += _heckhausen(categories) if fold(spec) == HECKHAUSEN else [_plain(spec, categories)]
    names = [*categories]
    for scale in scales:
        if scale.name in names:
            raise InputError(f"{quoted(scale.name)} (--scales) already names a category or another scale.")
        names.append(scale.name)
    return scales


def derived_columns(specs: Sequence[str]) -> Sequence[str]:
    """Name the columns that these scales compute, which a coder's file may hold as well."""
    return THEMES if HECKHAUSEN in map(fold, specs) else ()


def _plain(spec: str, categories: Sequence[str]) -> Scale:
    name, _, rest = (part.strip() for part in spec.partition("="))
    if not (name and rest):
        raise InputError(f"A scale is NAME=CATEGORY,CATEGORY or {HECKHAUSEN}, not {quoted(spec)} (--scales).")
    members, pending = [], ""
    for part in rest.split(","):
        pending += part
        if len(found := match_column(categories, pending.strip())) == 1:
            members.append(categories.index(found[0]))
            pending = ""
        elif pending.strip():  # the comma may be a part of a name
            pending += ","
    if pending.strip():
        raise InputError(
            f"The scale {quoted(name)} names {quoted(pending.split(',')[0].strip())}, which is not a category. "
            f"The categories are {listed(map(quoted, categories), 30)}."
        )
    return Scale(name, sorted(set(members)))


def _heckhausen(categories: Sequence[str]) -> list[Scale]:
    """Heckhausen (1963), as Gruber and Jockisch (2020) give it."""
    at = {
        code: position
        for position, name in enumerate(categories)
        for code in SUCCESS + FAILURE
        if re.fullmatch(_SIGNS.get(code, code.lower()), fold(name))
    }
    if missing := [code for code in SUCCESS + FAILURE if code not in at]:
        raise InputError(
            f"--scales {HECKHAUSEN} needs the categories {', '.join(SUCCESS + FAILURE)}. "
            f"The data lacks {', '.join(missing)}. Apos and Aneg can stand for A+ and A-."
        )

    def scale(name: str, own: Sequence[str], theme: str, needs: Sequence[str], bars: Sequence[str]) -> Scale:
        return Scale(name, [at[c] for c in own], theme, [at[c] for c in needs], [at[c] for c in bars])

    return [
        scale("hope of success", SUCCESS, "ST", needs=("NS", "ES"), bars=("NF", "IF", "C", "F")),
        scale("fear of failure", FAILURE, "FT", needs=("NF", "F"), bars=("NS", "ES", "P", "A+")),
    ]
