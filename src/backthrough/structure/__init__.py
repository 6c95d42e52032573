"""Layers over trees and DAGs: backpropagation through structure (Goller and Küchler 1996)."""

from backthrough.cells.trees import ChildSumCell, TreeCell
from backthrough.structure.brackets import from_brackets
from backthrough.structure.forest import Forest
from backthrough.structure.graphs import from_edges, from_nested
from backthrough.structure.lraam import LRAAM
from backthrough.structure.recursive import Recursive
from backthrough.structure.terms import from_terms

__all__ = [
    "LRAAM",
    "ChildSumCell",
    "Forest",
    "Recursive",
    "TreeCell",
    "from_brackets",
    "from_edges",
    "from_nested",
    "from_terms",
]
