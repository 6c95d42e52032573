"""--dates settles what a file's dates leave open."""

import re
from dataclasses import dataclass, replace
from typing import Self

from backthrough.errors import InputError
from backthrough.wording import quoted

ORDERS = ("day-first", "month-first", "year-first")
WEEKS = ("weeks", "sunday-weeks")  # ISO 8601's, and those of epidemiologists

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# Each word gives the months from January of the year that names a fiscal year to that fiscal year's start.
_FISCAL = {f"fy-from-{month}": at for at, month in enumerate(_MONTHS)}
_FISCAL |= {f"fy-to-{month}": at - 11 for at, month in enumerate(_MONTHS)}
_WORD = re.compile(rf"(?:^|[ ,]+)(as-written|from-[12][0-9]{{3}}|{'|'.join(_FISCAL)})(?![^ ,])")


@dataclass(frozen=True)
class DateHints:
    form: str | None = None  # This is one of `ORDERS` or `WEEKS`, or a format.
    usual: str | None = None  # The training file's form settles only dates that could be either.
    first_year: int | None = None  # Two-digit years lie in the hundred years from this one.
    fiscal: int | None = None  # Years are fiscal, and start so many months after January of their number.
    as_written: bool = False  # No other reading is tried, however the rows are ordered.

    @classmethod
    def parse(cls, typed: str | None) -> Self:
        words = _WORD.findall(typed or "")
        form = (_WORD.sub("", typed or "").strip(" ,") if words else typed) or None
        if form is not None and form not in ORDERS + WEEKS and "%" not in form:
            raise InputError(
                "--dates must be day-first, month-first, year-first, weeks, sunday-weeks, a format such as "
                f"%d/%m/%Y, or a word such as from-1900, fy-from-apr, fy-to-sep or as-written; not {quoted(form)}."
            )
        return cls(
            form,
            first_year=next((int(word[5:]) for word in words if word.startswith("from")), None),
            fiscal=next((_FISCAL[word] for word in words if word in _FISCAL), None),
            as_written="as-written" in words,
        )

    @property
    def format(self) -> str | None:
        return self.form if "%" in (self.form or "") else None

    def after(self, trained: Self) -> Self:
        """Fill in what these hints leave open from those by which the training file was read."""
        return replace(
            self,
            form=self.form or trained.format,
            usual=trained.form,
            first_year=self.first_year or trained.first_year,
            fiscal=trained.fiscal if self.fiscal is None and not self.as_written else self.fiscal,
            as_written=self.as_written or trained.as_written,
        )

    def __str__(self) -> str:
        """Write the hints as they would be typed. This is the inverse of `parse`."""
        century = f"from-{self.first_year}" if self.first_year else None
        fiscal = next((word for word, start in _FISCAL.items() if start == self.fiscal), None)
        return " ".join(filter(None, [self.form, century, fiscal, "as-written" if self.as_written else None]))
