"""`--tune` tries the same settings for every cell, on validation data alone."""

from backthrough.compare.search.outcome import Search
from backthrough.compare.search.running import run_search
from backthrough.compare.search.section import search_section
from backthrough.compare.search.space import Space, searched_settings

__all__ = ["Search", "Space", "run_search", "search_section", "searched_settings"]
