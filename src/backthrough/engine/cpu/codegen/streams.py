"""Fetch memory that a later step will want, a line at a time from within the products.

Asked for all at once, the lines would only fill the processor's queue of misses, and it would wait for them.
"""

from fractions import Fraction
from math import ceil
from typing import NamedTuple

from backthrough.engine.cpu.codegen.builder import Number, Val


class Stream(NamedTuple):
    start: Val
    pace: Fraction  # floats for each multiplication
    written: bool

    def after(self, multiplications: Number) -> "Stream":
        return self._replace(
            start=self.start + multiplications * self.pace.numerator // self.pace.denominator
        )

    def fetch(self, first: Number, turns: int, multiplications: int) -> None:
        """Ask for the share of some turns of a loop, which makes so many multiplications in each."""
        floats = ceil(self.pace * multiplications)
        for line in range(0, floats * turns, self.start.code.line):
            self.start.code.prefetch(self.start + (first * floats + line), self.written)
