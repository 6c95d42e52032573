"""A recipe records how a table became series, so that another can be prepared alike."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from backthrough.tables.times.grid import Grid


@dataclass(frozen=True)
class Source:
    """A source is one column of the file, and says how it becomes columns of `Series.values`."""

    name: str
    role: Literal["target", "input", "known"]
    levels: tuple[str, ...] | None = None  # for text: one 0/1 column each
    summed: bool = False  # totalled, not averaged, by --every
    held: bool = False  # carried over long gaps too, beside a 0/1 column that says when
    codes: tuple[float, ...] = ()  # the numbers that meant 'missing'

    @property
    def columns(self) -> tuple[str, ...]:
        if self.levels is not None:
            return tuple(f"{self.name} = {level}" for level in self.levels)
        return (self.name, f"{self.name} is stale") if self.held else (self.name,)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A recipe holds everything needed to prepare another file exactly as the training file was."""

    grid: Grid
    resampled: bool
    time: tuple[str, ...]
    time_parts: tuple[str, ...]  # what each of those columns holds, such as 'date' and 'hour'
    dates: str | None
    timezone: str | None
    id: str | None
    missing: tuple[str, ...]
    fill_limit: int  # steps
    sources: tuple[Source, ...]  # targets, then inputs, then known inputs

    @property
    def targets(self) -> tuple[str, ...]:
        return self._columns("target")

    @property
    def inputs(self) -> tuple[str, ...]:
        return self._columns("input")

    @property
    def known(self) -> tuple[str, ...]:
        return self._columns("known")

    @property
    def columns(self) -> tuple[str, ...]:
        """Name the columns of `Series.values`: targets, past inputs, then known inputs."""
        return self.targets + self.inputs + self.known

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, ready for JSON."""
        return asdict(self)

    def _columns(self, role: str) -> tuple[str, ...]:
        return tuple(name for source in self.sources if source.role == role for name in source.columns)
