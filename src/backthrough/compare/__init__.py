"""Fit every cell and baseline on a user's data, judge them, and write the run folder."""

from typing import Any

from backthrough.compare.comparison import compare
from backthrough.runs import Run
from backthrough.settings.sequences import Arrays

__all__ = [
    "compare",
    "compare_events",
    "compare_sequences",
    "compare_series",
    "compare_text",
    "compare_trees",
]


def compare_series(data: Any, **options: Any) -> Run:
    """Compare cells at forecasting a time series, given as a file or a DataFrame.

    The options are the flags of `backthrough compare series`, with underscores:
    `compare_series("jena.csv", target="T (degC)", lookback="120h", lead="12h")`.
    """
    return compare("series", data, options)


def compare_text(data: Any, **options: Any) -> Run:
    """Compare cells at coding texts into categories, given as a file or a DataFrame.

    The options are the flags of `backthrough compare text`, with underscores:
    `compare_text("stories.xlsx", text="story", group="person")`.
    """
    return compare("text", data, options)


def compare_trees(data: Any, **options: Any) -> Run:
    """Compare cells at predicting classes or numbers for trees and terms, or for their nodes.

    The options are the flags of `backthrough compare trees`, with underscores:
    `compare_trees("terms.csv", term="term", label="value")`.
    """
    return compare("trees", data, options)


def compare_events(data: Any, **options: Any) -> Run:
    """Compare cells at predicting the next event of a log, or the next frame of a piano roll.

    The options are the flags of `backthrough compare events`, with underscores:
    `compare_events("tickets.csv", id="ticket", event="activity")`.
    """
    return compare("events", data, options)


def compare_sequences(data: Any, **options: Any) -> Run:
    """Compare cells at giving a class or a number to each sequence, or to each of its steps.

    The options are the flags of `backthrough compare sequences`, with underscores:
    `compare_sequences("engines.csv", id="engine", target="life")`. The data may also be an array of
    (sequences, steps, channels), or a list of arrays. Then `label`, `target`, `group` and `split_column`
    hold an entry for each sequence, and `test` is a pair: `compare_sequences(x, label=y, test=(x2, y2))`.
    """
    return compare("sequences", *Arrays.gather(data, options))
