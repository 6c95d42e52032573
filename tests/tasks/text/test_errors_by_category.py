import pandas as pd
import pytest
from sklearn.metrics import f1_score

from backthrough.figures import load_page


@pytest.mark.parametrize("sample_run", ["text"], indirect=True)
def test_the_errors_are_those_of_the_codes_that_are_handed_over(sample_run):
    figures = {
        each.name: each.data for section in load_page(sample_run.path).sections for each in section.figures
    }
    codes, table = figures["out-of-fold"], figures["errors-by-category"].set_index("Category")
    assert table["F1"].is_monotonic_increasing
    for name, row in table.iterrows():
        given, chosen = pd.to_numeric(codes[f"{name} (given)"]), codes[name]
        assert (row["Missed"], row["False alarms"]) == ((given > chosen).sum(), (given < chosen).sum())
        assert row["F1"] == pytest.approx(f1_score(given, chosen))
        assert set(figures["categories"].query("category == @name")["Given"]) == {given.sum()}
