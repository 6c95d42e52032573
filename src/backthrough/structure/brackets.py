"""Labelled brackets, as in treebanks: `(3 (2 a) (4 (3 lovely) (2 film)))`."""

import re
import reprlib
from collections.abc import Callable, Iterable
from typing import Literal

from backthrough.errors import InputError
from backthrough.structure import limits
from backthrough.structure.forest import Forest
from backthrough.structure.merging import Merger

NO_TARGET = "_"
Tags = Literal["targets", "symbols", "symbols below the root"]  # A tag is what a bracket begins with.

# Only ASCII white space separates: some treebanks join the parts of a word with a no-break space.
_WORD = r"[^\s()]++"
_STRING = (
    r'"[^"\s()](?:[^"\\\n]|\\.)*+"(?=[\s)])'  # An S-expression may hold one, with spaces and brackets in it.
)
_TOKEN, _TOKEN_WITH_STRINGS = (
    re.compile(
        rf"(?P<open>\(\s*+(?:(?P<target>{word})"
        rf"(?:\s++(?P<leaf>{word})\s*+\)|\s*+\(\s*+(?P<wrapped>{word})\s*+\)\s*+\))?)?)"  # (NN cat) or (NN (cat))
        rf"|(?P<close>\))|(?P<word>{word})",
        re.ASCII,
    )
    for word in (_WORD, f"(?>{_STRING}|{_WORD})")
)


def from_brackets(
    text: Iterable[str] | str, *, arity: int | None = None, lowercase: bool = False, tags: bool = False
) -> Forest:
    """Read trees such as `(3 (2 a) (4 (3 lovely) (2 film)))`, from one text or from its lines.

    A bracket begins with its target, or with `_` if it has none. The words are the symbols. With `tags`, what a
    bracket begins with is a symbol too, so `(NP (DT a) (NN film))` is `NP(DT(a), NN(film))`. A node with more
    than `arity` children is refused, with its place.
    """
    whole = text if isinstance(text, str) else "\n".join(line.rstrip("\n") for line in text)
    return read_brackets(whole, arity, lowercase, "Line", "symbols" if tags else "targets")


def read_brackets(text: str, arity: int | None, lowercase: bool, line_word: str, tags: Tags) -> Forest:
    def where(offset: int) -> str:
        line, position = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
        return f"{line_word} {line}, position {position}"

    limits.check_nodes(text.count("("))
    _parse(text, merger := Merger(), arity, lowercase, tags, where)
    return merger.forest()


def read_tagged_cells(
    cells: list[str], arity: int | None, lowercase: bool, where: Callable[[int], str]
) -> Forest:
    """Read a tree or an S-expression from each cell, with its tags as symbols. `where` names a cell's place."""
    limits.check_nodes(sum(cell.count("(") for cell in cells))
    merger = Merger()
    for at, cell in enumerate(cells):

        def within(offset: int, at: int = at) -> str:
            return f"{where(at)}, position {offset + 1}"

        if " " not in cell:  # Text from a web page may have only no-break spaces.
            cell = cell.replace("\u00a0", " ")
        if re.fullmatch(_WORD, leaf := cell.strip(), re.ASCII):
            merger.finish_structure(merger.node(leaf.lower() if lowercase else leaf))
        else:
            _parse(cell.replace("\n", " "), merger, arity, lowercase, "symbols", within)
        if merger.structures != at + 1:
            raise InputError(f"{where(at)} must hold one tree, and has {merger.structures - at}.")
    return merger.forest()


def _parse(
    text: str, merger: Merger, arity: int | None, lowercase: bool, tags: Tags, where: Callable[[int], str]
) -> None:
    cased = str.lower if lowercase else str
    unclosed: list[tuple[int, str | None, list[int]]] = []  # each one's offset, tag and children so far
    bare_words = 0

    def fault(offset: int, cause: str) -> InputError:
        return InputError(f"{where(offset)}: {cause}.")

    def is_target() -> bool:
        if tags != "symbols below the root":
            return tags == "targets"
        return not unclosed or (len(unclosed) == 1 and unclosed[0][1] is None)

    for token in (_TOKEN_WITH_STRINGS if tags == "symbols" else _TOKEN).finditer(text):
        opens, target, leaf, wrapped, closes, word = token.groups()
        start = token.start()
        if opens and unclosed and text[start - 1] == "\n":
            cause = "this '(' is not closed before the next tree begins. Indent a line that continues a tree"
            raise fault(unclosed[-1][0], cause)
        if leaf := leaf or wrapped:
            node = merger.node(cased(leaf))
            node = node if is_target() else merger.node(target, [node])
        elif opens:
            if len(unclosed) >= limits.MOST_DEPTH:
                raise fault(start, limits.TOO_DEEP)
            unclosed.append((start, target, []))
            continue
        elif not unclosed:
            raise fault(start, "this ')' closes nothing" if closes else _outside(word))
        elif word:
            limits.check_nodes(bare_words := bare_words + 1)
            node = merger.node(cased(word))
        else:
            start, target, children = unclosed.pop()
            wrapper = target is None and len(children) == 1 and (is_target() or not unclosed)
            if arity is not None and len(children) > arity:
                raise fault(start, limits.too_many_children(len(children), arity))
            if wrapper:  # The Penn Treebank wraps each tree in one more pair of brackets.
                node = children[0]
            elif not children and target and not is_target():
                node = merger.node(cased(target))
            elif is_target() and (not children or target is None):
                raise fault(start, f"a bracket holds its target, or {NO_TARGET}, and then a word or brackets")
            else:
                node = merger.node(None if is_target() else target, children)
        if target not in (None, NO_TARGET) and is_target():
            merger.mark(node, target)
        if unclosed:
            unclosed[-1][2].append(node)
        else:
            merger.finish_structure(node)
    if unclosed:
        raise fault(unclosed[-1][0], "this '(' is never closed")


def _outside(word: str) -> str:
    return f"{reprlib.repr(word)} is outside any bracket, and a tree looks like (3 (2 good) (2 film))"
