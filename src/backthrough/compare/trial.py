"""A trial is one cell on one fold, with one seed and with every setting resolved."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from backthrough.runs import FitKey
from backthrough.runs.search import Values
from backthrough.settings import Settings


@dataclass(frozen=True)
class Trial:
    key: FitKey
    settings: Settings
    """These are the fold's resolved settings, with the cell's own number of units as `hidden`."""
    tested: bool = True
    """A candidate among several settings is only validated, so the test part has no say in the choice."""
    share: float = 1.0
    """It gets this share of a whole training's updates."""

    def candidate(self, **changes: Any) -> Self:
        """Return a trial of other settings for the model or its training, which is only validated."""
        return replace(self, settings=replace(self.settings, **changes), tested=False)

    def values(self) -> dict[str, Any]:
        """Return what the run folder keeps. Paths are left out, as files count by their content."""
        paths = {"cells", *self.settings.input_files}
        return {name: value for name, value in self.settings.to_dict().items() if name not in paths}


class Attempt(NamedTuple):
    """A search asks for a trial with this, as only the process that makes it need build the fold."""

    key: FitKey
    round: int
    number: int
    share: float
    values: Values
