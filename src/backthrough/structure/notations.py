"""A table's column may hold terms, S-expressions or Penn brackets, Python's tuples, or Newick."""

import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field

from backthrough.errors import InputError
from backthrough.structure import limits
from backthrough.structure.brackets import read_tagged_cells
from backthrough.structure.forest import Forest
from backthrough.structure.merging import Merger
from backthrough.structure.terms import read_terms

# Brackets and S-expressions have a space after their first word. These have a comma or a branch's length.
WITH_COMMAS = re.compile(
    r"""[(\[][(\[\s]*+(?:(?:'[^']*+'|"[^"]*+")[)\]]*+\s*+,|[^\s(,]++,|,[^\s])|\(.*;\s*+$""", re.ASCII
)
_TUPLE_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[^\s()\[\],'"]++|\S""")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?""")
_NEWICK_TOKEN = re.compile(r"'(?:[^']|'')*+'|\[[^\[\]]*+\]|:\s*+[-+.\deE]*+|[^\s()\[\],:;']++|\S")
_SUPPORT = re.compile(r"[\d.]+(/[\d.]+)*")


def read_cells(
    cells: list[str], arity: int | None, lowercase: bool, where: Callable[[int], str]
) -> tuple[Forest, str]:
    """Read a structure from each cell, and name the notation. `where` names a cell's place in a refusal."""
    # No term begins with a bracket.
    nested = [
        cell.strip() for cell in cells if isinstance(cell, str) and cell.lstrip().startswith(("(", "["))
    ]
    if not nested or not all(isinstance(cell, str) for cell in cells) or not _are_nested(cells, nested):
        return read_terms(cells, arity, where), "terms"
    if 2 * sum(bool(WITH_COMMAS.match(cell)) or cell[0] == "[" for cell in nested) <= len(nested):
        return read_tagged_cells(cells, arity, lowercase, where), "brackets"
    newick = any(
        cell.endswith(";") or (cell[0] == "(" and re.search(r":\s*[\d.]+\s*[,)]", _QUOTED.sub("", cell)))
        for cell in nested
    )
    if not newick and not any(re.search(r"""['"\[]""", cell) for cell in nested):
        raise InputError(
            f"{where(0)} could be Newick or tuples. End each Newick tree with ';', or quote the symbols of tuples."
        )
    limits.check_nodes(sum(1 + cell.count(",") + cell.count("(") + cell.count("[") for cell in cells))
    merger = Merger()
    for at, cell in enumerate(cells):
        try:
            merger.finish_structure((_newick if newick else _tuple)(cell, merger, arity))
        except _Fault as fault:
            raise InputError(f"{where(at)}, position {fault.offset + 1}: {fault.cause}.") from None
    return merger.forest(), "Newick" if newick else "tuples"


def _are_nested(cells: list[str], nested: list[str]) -> bool:
    """A leaf has no bracket in any notation, so only the other cells show which it is."""
    return len(nested) >= sum("(" in cell for cell in cells) - len(nested)


class _Fault(Exception):
    def __init__(self, offset: int, cause: str) -> None:
        self.offset, self.cause = offset, cause


@dataclass
class _Open:
    """This bracket has not been closed yet."""

    offset: int
    closer: str
    children: list[int] = field(default_factory=list)
    symbol: str | None = None

    def node(self, merger: Merger, arity: int | None) -> int:
        if arity is not None and len(self.children) > arity:
            raise _Fault(self.offset, limits.too_many_children(len(self.children), arity))
        return merger.node(self.symbol, self.children)


def _open(unclosed: list[_Open], token: re.Match[str]) -> None:
    if len(unclosed) > limits.MOST_DEPTH:
        raise _Fault(token.start(), limits.TOO_DEEP)
    unclosed.append(_Open(token.start(), ")" if token[0] == "(" else "]"))


def _tuple(text: str, merger: Merger, arity: int | None) -> int:
    """Read ('f', 'x', ('g', 1)) as f(x, g(1)). A tuple that begins with a tuple has no symbol."""
    unclosed, after_item = [_Open(0, "")], False
    for token in _TUPLE_TOKEN.finditer(text):
        word, inner = token[0], unclosed[-1]
        if word == inner.closer:
            unclosed.pop()
            unclosed[-1].children.append(inner.node(merger, arity))
        elif after_item != (word == ",") or word in (")", "]", "'", '"') or (after_item and not inner.closer):
            raise _Fault(
                token.start(), f"{reprlib.repr(word)} does not fit a tuple such as ('f', 'x', ('g', 'y'))"
            )
        elif word in ("(", "["):
            _open(unclosed, token)
        elif word != ",":
            name = re.sub(r"""\\(['"\\])""", r"\1", word[1:-1]) if word[0] in "'\"" else word
            if inner.closer and inner.symbol is None and not inner.children:
                inner.symbol = name
            else:
                inner.children.append(merger.node(name))
        after_item = word not in ("(", "[", ",")
    if unclosed[1:] or not after_item:
        raise _Fault(
            unclosed[-1].offset, "this bracket is never closed" if unclosed[1:] else "the tuple is empty"
        )
    return unclosed[0].children[0]


def _newick(text: str, merger: Merger, arity: int | None) -> int:
    """Read (x:0.1,(y,z)g)f; as f(x, g(y, z)). Lengths, comments and an inner node's support are no symbols."""
    unclosed, node, named = list[_Open](), _Open(0, ""), False
    if not (text := text.rstrip().removesuffix(";")).strip():
        raise _Fault(0, "the tree is empty")
    for token in _NEWICK_TOKEN.finditer(text):
        word = token[0]
        if word == "(" and not (named or node.closer):
            _open(unclosed, token)
        elif word in (",", ")") and unclosed:
            unclosed[-1].children.append(node.node(merger, arity))
            node, named = unclosed.pop() if word == ")" else _Open(token.end(), ""), False
        elif word[0] == ":":
            named = True
        elif word[0] == "[" and word[1:]:
            continue
        elif named or word in ("(", ")", ",", ";", "[", "]", "'"):
            raise _Fault(
                token.start(), f"{reprlib.repr(word)} does not fit a Newick tree such as (a:0.1,(b,'c d')e);"
            )
        else:
            name = word[1:-1].replace("''", "'") if word[0] == "'" else word
            node.symbol, named = None if node.children and _SUPPORT.fullmatch(word) else name, True
    if unclosed:
        raise _Fault(unclosed[-1].offset, "this '(' is never closed")
    return node.node(merger, arity)
