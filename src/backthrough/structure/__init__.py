"""Layers over trees and DAGs: backpropagation through structure (Goller and Küchler 1996)."""

from backthrough.cells.trees import ChildSumCell, TreeCell
from backthrough.structure.brackets import from_brackets
from backthrough.structure.conllu import from_conllu
from backthrough.structure.documents import from_json
from backthrough.structure.forest import Forest
from backthrough.structure.graphs import from_edges, from_nested
from backthrough.structure.lraam import LRAAM
from backthrough.structure.recursive import Recursive
from backthrough.structure.syntax import from_ast
from backthrough.structure.terms import from_terms

__all__ = [
    "LRAAM",
    "ChildSumCell",
    "Forest",
    "Recursive",
    "TreeCell",
    "from_ast",
    "from_brackets",
    "from_conllu",
    "from_edges",
    "from_json",
    "from_nested",
    "from_terms",
]
