"""The report's sections for texts."""

from collections.abc import Callable, Sequence

from backthrough.figures import Section
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.text.coded import Coded
from backthrough.tasks.text.paper.claims import absent_claims, claims_section
from backthrough.tasks.text.paper.dichotomised import dichotomised_section
from backthrough.tasks.text.paper.hypotheses import CellPair
from backthrough.tasks.text.scales import Scale
from backthrough.tasks.text.sections.errors import errors_section
from backthrough.tasks.text.sections.more_codes import more_codes_section
from backthrough.tasks.text.sections.out_of_fold import out_of_fold_section
from backthrough.tasks.text.sections.persons import persons_section
from backthrough.tasks.text.sections.scores import category_section, stratum_section
from backthrough.tasks.text.sections.usable import usable_section
from backthrough.tasks.text.usability import Usability


def report_sections(
    coded: Coded, scales: Sequence[Scale], probabilities: Callable[[Sequence[str]], Floats]
) -> list[Section]:
    """Make those that the run has the columns and cells for. `probabilities` runs the model that is handed over."""
    pair, usability = CellPair.of(coded), Usability.of(coded)
    sections = [
        usable_section(usability) if usability else None,
        persons_section(coded, scales),
        more_codes_section(coded, probabilities),
        category_section(coded, coded.rule),
        stratum_section(coded),
        dichotomised_section(coded, scales),
        claims_section(pair, grouped=coded.corpus.grouped) if pair else absent_claims(coded.results.cells),
        errors_section(coded, coded.rule),
        out_of_fold_section(coded),
    ]
    return [section for section in sections if section]
