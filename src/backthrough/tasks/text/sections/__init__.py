"""The report's sections for texts."""

from collections.abc import Sequence

from backthrough.figures import Section
from backthrough.tasks.shared.thresholds import Rule
from backthrough.tasks.text.coded import Coded
from backthrough.tasks.text.hypotheses import Duel
from backthrough.tasks.text.scales import Scale
from backthrough.tasks.text.sections.claims import claims_section
from backthrough.tasks.text.sections.errors import errors_section
from backthrough.tasks.text.sections.persons import persons_section
from backthrough.tasks.text.sections.scores import category_section, dichotomised_section, stratum_section


def report_sections(coded: Coded, rule: Rule, scales: Sequence[Scale]) -> list[Section]:
    """Those that the run has the columns and cells for."""
    duel = Duel.of(coded)
    sections = [
        claims_section(duel, grouped=coded.corpus.grouped) if duel else None,
        category_section(coded, rule),
        stratum_section(coded),
        dichotomised_section(coded, scales),
        persons_section(coded, scales),
        errors_section(coded, rule),
    ]
    return [section for section in sections if section]
