import csv
import math
import re
import shutil
import statistics

import pandas as pd
import pytest

import backthrough as bt
from backthrough.errors import InputError
from backthrough.figures import Chart, load_page, to_plotly
from backthrough.figures.tiles import Scale
from backthrough.report import redraw
from backthrough.report.page import columns_of
from backthrough.report.terms import TERMS, Glossary
from backthrough.runs import FitKey, RunFolder


@pytest.fixture
def copy(sample_report, tmp_path):
    shutil.copytree(sample_report.parent / "figures", tmp_path / "figures")
    return tmp_path


def test_the_stored_figures_alone_give_the_same_page(sample_report, copy):
    assert redraw(copy).read_bytes() == sample_report.read_bytes()


def test_no_cell_of_a_csv_is_a_formula(sample_report):
    cells = [
        cell
        for path in sample_report.parent.glob("figures/*.csv")
        for row in csv.reader(path.read_text("utf-8-sig").splitlines())
        for cell in row
    ]
    assert "'=1+1" in cells
    assert not any(cell.startswith("=") for cell in cells)


@pytest.mark.parametrize("name", ["scores.csv", "index.json"])
@pytest.mark.parametrize("damage", ["removed", "emptied", "cut short", "one digit"])
def test_damaged_figures_are_refused(copy, name, damage):
    path = copy / "figures" / name
    content = path.read_bytes()
    path.unlink()
    left = {"emptied": b"", "cut short": content[:-9], "one digit": content.replace(b"1", b"2", 1)}
    if damage == "one digit" and name == "index.json":
        left[damage] = content.replace(b'"sha256": "', b'"sha256": "0', 1)
    if damage in left:
        path.write_bytes(left[damage])
    with pytest.raises(InputError, match="missing or damaged"):
        redraw(copy)


def test_plotly_accepts_every_chart_for_a_notebook(sample_report):
    figures = [figure for section in load_page(sample_report.parent).sections for figure in section.figures]
    drawn = {chart.name: to_plotly(chart) for chart in figures if isinstance(chart, Chart)}
    assert [trace.name for trace in drawn["learning"].data if trace.showlegend] == ["rnn", "lstm", "gru"]
    assert [trace.xaxis for trace in drawn["maps"].data] == ["x", "x2"]
    assert drawn["tiles"].data[0].z[0][0] is None


def test_a_private_table_is_named_and_not_sent(sample_report):
    page = sample_report.read_text("utf-8")
    assert (
        "figures/private.csv" in page
        and 'download="private.csv"' not in page
        and "what a client wrote" not in page
    )


def test_a_large_count_has_no_decimals():
    (column,) = columns_of(pd.DataFrame({"nodes": [31.5, 1088.5, 318_582.0]}))
    assert column.cells == ["31.5", "1,088.5", "318,582"]


def test_a_term_is_spelled_out_once_and_not_inside_another():
    glossary = Glossary(["blend"], {})
    assert [term for term, _ in glossary.new_in(["gru-cho has a macro-F1 and an sMAPE"])] == [
        "gru-cho",
        "macro-F1",
        "sMAPE",
        "F1",
    ]
    assert glossary.new_in(["SMAPE and NSE"]) == [("NSE", "; ".join(TERMS["NSE"]))]
    assert [term for term, _ in glossary.new_in(["The blend of cells took 3 epochs"])] == [
        "blend",
        "cell",
        "epoch",
        "recurrent network",
    ]


def test_every_score_of_a_task_is_explained_with_its_direction(sample_run):
    page = sample_run.report.read_text("utf-8")
    explained = dict(re.findall(r"<dfn>(.*?)</dfn>: (.*?)\. (?=<)", page))
    assert len(explained) == page.count("<dfn>")
    for metric in sample_run.results["metrics"]:
        label = re.sub(r"top-\d+", "top-k", metric["label"])
        term = label if label in TERMS else f"{label} ({metric['unit']})"
        direction = "nearer 0" if term == "bias (%)" else "higher" if metric["higher_is_better"] else "lower"
        assert f"{direction} is better" in explained[term]
    for term in (*sample_run.results["models"], "cell", "epoch", "gradient", "baseline"):
        assert term in explained or f"{term} (" in sample_run.verdict
    assert ("nats" in explained) == (sample_run.results["task"] == "events")


def test_the_scores_lead_with_the_measure_that_chose_and_kept_epochs_are_ringed(sample_run):
    run, sections = sample_run, load_page(sample_run.path).sections
    figures = {figure.name: figure.data for section in sections for figure in section.figures}
    metric = run.results["metrics"][0]
    (_, test, _, validation), first = figures["results"].columns[:4], figures["results"].iloc[0]
    assert test.startswith(f"Test {metric['label']}") and first["Model"] == run.best
    assert first[validation] == pytest.approx(run.results["models"][run.best]["validation"][metric["key"]])
    assert (
        next(each for each in sections if each.title == "Scores")
        .paragraphs[0]
        .startswith(f"{run.best} was chosen by its validation {metric['label']}")
    )

    folds = run.settings.get("folds") or 1
    fits = [RunFolder(run.path).read_fit(FitKey(*key))[0] for key in run.results["fits"] if key[1] < folds]
    for cell, curve in figures["learning"][lambda data: data["part"] != "Training loss"].groupby("model"):
        (ring,) = curve.loc[curve["kept"], "epoch"]
        assert ring == curve["epoch"][curve["loss"].idxmin()]
        assert ring == statistics.median_low(fit.history.best_epoch for fit in fits if fit.name == cell)


def test_a_notebook_shows_the_verdict_and_the_scores_as_text(sample_run):
    run = bt.load(sample_run.path)
    run.results["title"] = "<script>1</script>"
    shown = run._repr_html_()
    assert "<script" not in shown and run.verdict[:25] in shown
    rows = [re.findall("<td.*?>(.*?)</td>", row) for row in shown.split("<tr")[2:]]
    scores = run.scores[run.results["metrics"][0]["key"]]
    assert rows[0][0] == run.best
    assert {row[0]: float(row[1]) for row in rows} == pytest.approx(scores.to_dict(), abs=1e-3)


def test_a_tile_has_the_colour_of_its_value():
    scale = Scale("", 0, 4, ["#000000", "#204060", "#ffffff"])
    assert [scale.colour(value) for value in (-1, 1, 2, math.inf)] == [
        "#000000",
        "#102030",
        "#204060",
        "#ffffff",
    ]
