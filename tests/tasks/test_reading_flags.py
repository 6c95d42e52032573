"""Each flag on how a table was saved settles that for every task."""

from dataclasses import fields

import numpy as np
import pandas as pd
import pytest

from backthrough.settings.events import EventsSettings
from backthrough.settings.sequences import SequencesSettings
from backthrough.settings.text import TextSettings
from backthrough.settings.trees import TreesSettings
from backthrough.tables import ReadOptions, SeriesOptions, prepare_series
from backthrough.tasks.events.reading import read_training
from backthrough.tasks.sequences.reading import read
from backthrough.tasks.sequences.tabular import Known
from backthrough.tasks.text.corpus import read_corpus
from backthrough.tasks.trees.reading import read_source

WORDS = ["брак", "срок"]
FRAME = pd.DataFrame(
    {"case": np.repeat(["a", "b"], 6), "word": np.repeat(WORDS, 6), "y": np.arange(12) ** 2 % 7 + 0.5}
)


def trees(path, **flags):
    settings = TreesSettings(term="word", label="y", **flags)
    return read_source(path, settings, settings, labelled=True)


READERS = {
    "series": lambda path, **flags: [
        s.id for s in prepare_series(path, SeriesOptions(target="y", id="word", **flags)).series
    ],
    "text": lambda path, **flags: (
        read_corpus(path, TextSettings(text="case", labels="word", **flags)).categories
    ),
    "trees": lambda path, **flags: list(trees(path, **flags).forest.vocabulary),
    "events": lambda path, **flags: (
        read_training(path, EventsSettings(id="case", event="word", **flags), []).events
    ),
    "sequences": lambda path, **flags: read(path, SequencesSettings(id="word", **flags), Known()).names,
}


@pytest.mark.parametrize("task", READERS)
def test_the_flags_reach_every_reader(tmp_path, task):
    text = "case~word~y\nx~not~1\n\n" + FRAME.to_csv(index=False, sep="~")
    (path := tmp_path / "table.txt").write_text(text, "cp1251")
    assert READERS[task](path, encoding="cp1251", delimiter="~", header=4) == WORDS
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.concat([FRAME, FRAME]).assign(word="other").to_excel(book, sheet_name="Large", index=False)
        FRAME.to_excel(book, sheet_name="Small", index=False)
    assert READERS[task](path, sheet="small") == WORDS


@pytest.mark.parametrize(
    "settings", [EventsSettings, SequencesSettings, SeriesOptions, TextSettings, TreesSettings]
)
def test_no_option_hides_a_property_that_the_reader_uses(settings):
    properties = {name for name, value in vars(ReadOptions).items() if isinstance(value, property)}
    assert properties and not properties & {field.name for field in fields(settings)}


def test_the_target_of_a_tree_may_be_a_usual_code():
    for flags, expected in (({}, np.nan), ({"missing": "as-written"}, -999)):
        source = trees(FRAME.assign(y=[-999, *FRAME["y"][1:]]), **flags)
        np.testing.assert_equal(source.numbers(ReadOptions())[0][0], expected)
