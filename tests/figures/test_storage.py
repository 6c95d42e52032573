import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from backthrough import InputError
from backthrough.figures import Lines, Page, Section, Table, load_page, save_page


def round_trip(folder, *figures):
    section = Section(title="", figures=figures)
    save_page(Page(title="", subtitle="", verdict=[], models={}, sections=[section], methods=""), folder)
    return load_page(folder).sections[0].figures[0].data


@settings(max_examples=30)
@given(st.lists(st.text("=+-@'\", \n\r\ta1ü"), min_size=1, max_size=5))
@example(["NA", "null", "007", "1e5", "True", "", "'=1", "-"])
def test_text_comes_back_as_it_was(tmp_path_factory, texts):
    table = Table(name="texts", title="", data=pd.DataFrame({"=heading": texts}))
    assert round_trip(tmp_path_factory.getbasetemp(), table).to_dict("list") == {"=heading": texts}


def test_numbers_flags_and_clock_times_come_back(tmp_path):
    times = pd.date_range("2024-03-31 01:00", periods=3, freq="h", tz="Europe/Berlin")
    data = pd.DataFrame(
        {"x": [-1.5, np.nan, np.inf], "n": [1, -2, 3], "flag": [True, False, True], "at": times}
    )
    loaded = round_trip(tmp_path, Table(name="mixed", title="", data=data))
    pd.testing.assert_frame_equal(loaded.drop(columns="at"), data.drop(columns="at"))
    assert list(loaded["at"].dt.hour) == [1, 3, 4]


def test_an_edited_index_is_noticed_but_other_line_endings_are_not(tmp_path):
    round_trip(tmp_path, Table(name="scores", title="The GRU lost", data=pd.DataFrame({"a": [1]})))
    index = tmp_path / "figures" / "index.json"
    index.write_bytes(index.read_bytes().replace(b"\n", b"\r\n"))
    assert load_page(tmp_path).sections[0].figures[0].title == "The GRU lost"
    index.write_bytes(index.read_bytes().replace(b"lost", b"won"))
    with pytest.raises(InputError, match=r"index\.json has been changed"):
        load_page(tmp_path)


def test_a_mistaken_figure_fails_where_it_is_made(tmp_path):
    data = pd.DataFrame({"a": [1]})
    with pytest.raises(ValueError, match="no column 'b'"):
        Lines(name="curve", title="", data=data, x="a", y="b")
    with pytest.raises(ValueError, match="cannot be the name"):
        Table(name="a/b", title="", data=data)
    with pytest.raises(ValueError, match="share a name"):
        round_trip(tmp_path, *[Table(name="twice", title="", data=data)] * 2)
