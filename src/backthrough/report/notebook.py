"""A notebook shows a run as its verdict, its scores and its advice."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from backthrough.report.page import columns_of, template
from backthrough.report.scores import score_table
from backthrough.report.terms import Glossary
from backthrough.stats import Metric


def notebook_html(results: Mapping[str, Any], report: Path) -> str:
    """Draw the content of `results.json` with no script and no style sheet, so that any theme suits it."""
    metrics = [Metric(**each) for each in results["metrics"]]
    table = score_table(metrics, results["models"], results["best"])
    terms = Glossary(results["models"], {}).new_in([results["verdict"], *table.columns, *results["models"]])
    return template("notebook").render(
        results=results, columns=columns_of(table), rows=len(table), terms=terms, report=report
    )
