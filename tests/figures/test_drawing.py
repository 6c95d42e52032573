import pandas as pd

from backthrough.figures import Points
from backthrough.figures.drawing import to_plotly


def test_a_diagonal_spans_the_true_values_in_every_panel():
    data = pd.DataFrame({"true": [2.0, 9.0, 4.0], "said": [3.0, 7.0, 5.0], "model": ["a", "a", "b"]})
    chart = Points(name="fit", title="Fit", data=data, x="true", y="said", panel="model", diagonal=True)
    rules = [(rule.xref, rule.x0, rule.y0, rule.x1, rule.y1) for rule in to_plotly(chart).layout.shapes]
    assert rules == [("x", 2, 2, 9, 9), ("x2", 2, 2, 9, 9)]
