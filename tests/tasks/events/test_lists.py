import gzip
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backthrough.errors import InputError
from backthrough.tasks.events.lists import read_lists

PIECES = [[["60", "64"], []], [["Tür"]]]


def read_parts(data, is_log=None):
    corpus, parts = read_lists(data, is_log=is_log), {}
    steps = iter(sorted(corpus.events[at] for at in np.flatnonzero(row)) for row in corpus.on.toarray())
    for at, length in enumerate(corpus.lengths):
        part = "" if corpus.parts is None else corpus.parts[at]
        parts.setdefault(part, []).append([next(steps) for _ in range(length)])
    return parts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, packed):
    content = json.dumps({" Train": PIECES, "dev": PIECES}, indent=1, ensure_ascii=False)
    content = content.replace("\n", "\r\n").encode(encoding)
    path = tmp_path / ("pieces.json.gz" if packed else "pieces.json")
    path.write_bytes(gzip.compress(content) if packed else content)
    assert read_parts(path) == {"train": PIECES, "validation": PIECES}


def test_an_event_is_the_same_however_it_is_written():
    frames = [[60], (60.0,), {" 60"}, np.array([60])]
    assert read_parts([frames]) == {"": [[["60"]] * 4]}
    assert read_parts([[["Tu\u0308r"]]]) == {"": [[["Tür"]]]}  # as macOS spells it


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"train": [[[60],\n [62', "line 2, column 5"),
        ("[[[60], 64], [62]]", "Piece 1, frame 2 is '64', not a list of events"),
        ("[[60, [64]], [62]]", r"Case 1, step 2 is '\[64\]'"),
        ('{"test": [["a", null]]}', "Test case 1, step 2 is 'None'"),
        ('[["a"], "bc"]', "Case 2 is 'bc', not a list of events"),
        ('{"test": [[[60]], [[60], [60.5]]]}', "Test piece 2, frame 2 holds '60.5'"),
        ("[[[true]]]", "holds 'True'"),
        ("[[[null]]]", "holds 'None'"),
        ("[[[NaN]]]", "holds 'nan'"),
        ("[[[[60, 1]]]]", r"holds '\[60, 1\]'"),
        ("[[[0, 0, 1], [1, 0, 1]]]", "a value for every event"),
        ("[[[0, 0, 64], [90, 0, 0]]]", "a value for every event"),
        ("\n", "is empty"),
        ('{"trian": [[[60]]]}', "'trian' is not a part"),
        ('{"train": [[[60]]], "train": [[[62]]]}', "'train' comes twice"),
        ('{"valid": [[[60]]], "dev": [[[62]]]}', "two validation parts"),
        ('{"train": []}', "no pieces"),
        ("{}", "empty"),
        pytest.param("[" * 100_000, "nested too deep", id="deep"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, content, message):
    path = tmp_path / "pieces.json"
    path.write_text(content)
    with pytest.raises(InputError, match=message):
        read_parts(path)


def test_lists_of_names_are_a_log_and_a_series_of_them_keeps_its_index():
    corpus = read_lists(pd.Series([[], ["open", 7], np.array(["open"])], ["x", "y", "z"]))
    assert corpus.is_log and corpus.names.tolist() == ["x", "y", "z"] and corpus.lengths.tolist() == [0, 2, 1]
    assert not read_lists([[], [["open"]]]).is_log
    with pytest.raises(InputError, match="frame 1 is '60', not a list"):
        read_lists([[60, 64]], is_log=False)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2)
KEYS = st.sampled_from(["train", "test", "other"])


@settings(max_examples=60)
@given(
    st.lists(
        st.recursive(
            SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=8
        )
    )
)
def test_any_json_gives_pieces_or_a_refusal(value):
    try:
        pieces = read_parts(value)[""]
    except InputError:
        return
    assert list(map(len, pieces)) == list(map(len, value))
