"""Whether a difference between models is real: scores, paired tests and the verdict."""

from backthrough.stats.contest import Comparison, Contender, Metric
from backthrough.stats.paired import Estimate, difference, holm, holm_intervals, mean_score
from backthrough.stats.periods import Company, time_blocks
from backthrough.stats.scores import Blocks, Score, score_cases, score_losses, score_totals
from backthrough.stats.verdict import Verdict, judge
from backthrough.stats.wording import Subject, describe

__all__ = [
    "Blocks",
    "Company",
    "Comparison",
    "Contender",
    "Estimate",
    "Metric",
    "Score",
    "Subject",
    "Verdict",
    "describe",
    "difference",
    "holm",
    "holm_intervals",
    "judge",
    "mean_score",
    "score_cases",
    "score_losses",
    "score_totals",
    "time_blocks",
]
