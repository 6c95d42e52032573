"""What the coding tools export gives the same codes as a column for each category."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import backthrough as bt
from backthrough.settings.text import TextSettings
from backthrough.tasks.text.corpus import read_corpus

CASES = Path(__file__).with_name("cases")
NAMED = pd.read_csv(CASES / "hash_labels.csv").set_index("text")["label"].str.split("#")
EXPECTED = {text: set(names) for text, names in NAMED.items()}


def read(data, **options):
    return read_corpus(data, TextSettings(**{"text": "text"} | options))


def codes(corpus):
    names = np.array(corpus.categories)
    return {text: set(names[row]) for text, row in zip(corpus.texts, corpus.codes, strict=True)}


def json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("coded_segments.csv", {"text": "Segment", "labels": "Code"}),
        ("coded_segments.csv", {"text": "Segment", "labels": "Code", "group": "Document name"}),
        ("hash_labels.csv", {"labels": "label"}),
        ("hash_labels.csv", {"labels": "label", "separator": "#"}),
        ("choices.csv", {"labels": "topic"}),
        ("accept_reject.jsonl", {"labels": "label"}),
        ("code_counts.csv", {"counts": True}),
        ("code_counts.csv", {"counts": True, "labels": "late,price,broken"}),
    ],
)
def test_each_tools_export_gives_the_same_codes(name, options):
    corpus = read(CASES / name, **options)
    assert (len(corpus.texts), corpus.known.all(), codes(corpus)) == (120, True, EXPECTED)
    assert dict(zip(corpus.categories, corpus.codes.sum(0), strict=True)) == {
        "broken": 74,
        "late": 66,
        "price": 61,
    }


@pytest.mark.parametrize("mark", [";", "+", "/", " & ", ","])
def test_the_separator_of_names_does_not_split_the_table(tmp_path, mark):
    NAMED.str.join(mark).to_csv(path := tmp_path / "names.csv")
    assert codes(read(path, labels="label", separator=mark)) == EXPECTED
    assert mark == " & " or codes(read(path, labels="label")) == EXPECTED


def test_a_mark_within_names_is_no_separator():
    names = ["C", "C#", "C++", "F#", "I/O", "R"]
    assert read(pd.DataFrame({"text": names, "label": names}), labels="label").categories == names


@pytest.mark.parametrize("options", [{}, {"labels": "late,price,broken"}])
def test_counts_are_not_passed_over(options):
    with pytest.raises(bt.InputError, match="--counts"):
        read(CASES / "code_counts.csv", **options)


def test_counts_beside_blanks_and_other_numbers():
    frame = pd.DataFrame(
        {"text": list("abcde"), "id": range(5), "age": [31, 0, 45, 28, 31], "hope": [1, None, 3, 1, None]}
    )
    assert read(frame, counts=True, ignore="id").codes.tolist() == [[1], [0], [1], [1], [0]]


def test_rows_that_often_agree_are_copies_and_not_joined():
    rows = NAMED.explode().reset_index()
    assert codes(read(rows.sample(frac=1, random_state=0), labels="label")) == EXPECTED
    assert len(read(rows, labels="label", same_text="apart").texts) == 201
    twice = pd.concat([rows, rows])
    assert len(read(twice, labels="label").texts) == 402
    assert codes(read(twice, labels="label", same_text="join")) == EXPECTED


def test_label_studios_json_and_prodigys_choices(tmp_path):
    studio = (
        {"text": text, "topic": {"choices": names} if names[1:] else names[0]}
        for text, names in NAMED.items()
    )
    assert codes(read(json_lines(tmp_path / "studio.jsonl", studio), labels="topic")) == EXPECTED
    chosen = [{"text": text, "accept": names, "answer": "accept"} for text, names in NAMED.items()]
    chosen.append({"text": "skipped", "accept": [], "answer": "ignore"})
    assert codes(read(json_lines(tmp_path / "prodigy.jsonl", chosen), labels="accept")) == EXPECTED


def test_a_label_that_was_ignored_or_never_asked_is_unknown():
    rows = [
        ("a", "hope", "Accept."),
        ("b", "hope", ""),
        ("a", "fear", "ignore"),
        ("b", "fear", "reject"),
        ("c", "fear", "ignore"),
    ]
    corpus = read(pd.DataFrame(rows, columns=["text", "label", "answer"]), labels="label")
    assert np.where(corpus.known, corpus.codes, None).tolist() == [[None, 1], [0, None]]
    assert corpus.uncoded.to_dict("list") == {"row": [5], "text": ["c"]}


@pytest.mark.parametrize(
    "cell", [[[0, 4, "hope"]], '[{"start": 0, "labels": ["hope"]}]', '{"taxonomy": [["a"]]}']
)
def test_spans_are_refused(cell):
    with pytest.raises(bt.InputError, match="are nested"):
        read(pd.DataFrame({"text": ["a", "b"], "label": [cell, cell]}), labels="label")


def test_a_file_that_is_not_unicode_shows_a_word_as_it_was_read():
    note = next(note for note in read(CASES / "cp1251.csv", labels="codes").notes if "--encoding" in note)
    assert note.split("'")[1].encode("cp1252") in (CASES / "cp1251.csv").read_bytes() and not note.isascii()
    assert read(CASES / "cp1251.csv", labels="codes", encoding="cp1251").categories == [
        "брак",
        "срок",
        "цена",
    ]


def test_lists_of_accepted_choices_mean_the_same_in_a_csv(tmp_path):
    frame = pd.DataFrame({"text": NAMED.index, "accept": NAMED.to_numpy(), "answer": "accept"})
    frame.to_csv(path := tmp_path / "answers.csv", index=False)
    corpus = read(path, labels="accept")
    assert codes(corpus) == EXPECTED and corpus.known.all()


def test_an_answer_that_is_no_verdict_can_be_ignored():
    frame = pd.read_csv(CASES / "hash_labels.csv")
    frame["answer"] = np.resize(["accept", "reject"], len(frame))
    assert codes(read(frame, labels="label", ignore="answer")) == EXPECTED
