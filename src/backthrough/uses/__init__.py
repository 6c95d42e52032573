"""What a model of any kind uses: which inputs, and how much history.

Some of each validation case's data is *scrambled*, which means that another case's takes its place, and the rise
in the error is tested as a difference between models is. `scrambling` changes the data, `measure` chooses what to
change, and `telling` turns the tables into sentences and figures.
"""

from backthrough.uses.measure import History, Use, measure, measure_history
from backthrough.uses.scrambling import Sample, Scramble, affordable, blocks_from, donors_among
from backthrough.uses.telling import findings, section, window_advice

__all__ = [
    "History",
    "Sample",
    "Scramble",
    "Use",
    "affordable",
    "blocks_from",
    "donors_among",
    "findings",
    "measure",
    "measure_history",
    "section",
    "window_advice",
]
