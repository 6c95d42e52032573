"""CoNLL-U, the format of Universal Dependencies, has a line for each word, which names the word's head."""

import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from backthrough.errors import InputError
from backthrough.structure.forest import Forest
from backthrough.structure.unfolding import Expansion, unfold

_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_OWN_COLUMNS = re.compile(r"\s*+#\s*+global\.columns\s*+=(.*)")  # CoNLL-U Plus begins so.
_FIRST_WORD = re.compile(r"(?:\s*+#.*+)*+\s*+[01](?:[-.]\d+)?+[ \t]++[^\s(]")
_NOT_A_WORD = re.compile(
    r"[0-9]+[-.][0-9]+"
)  # A token that spans words, and an empty node, are outside the tree.
_COMMENT = re.compile(r"#([^=]*)=(.*)")


@dataclass(eq=False)
class _Word:
    line: int
    number: int  # It is 0 for the node above the roots.
    cells: dict[str, str]
    children: list["_Word"] = field(default_factory=list)
    target: str | None = None


def from_conllu(
    text: Iterable[str] | str,
    *,
    symbol: str = "form",
    target: str | None = None,
    lowercase: bool = False,
    arity: int | None = None,
) -> Forest:
    """Read dependency trees in CoNLL-U, from one text or from its lines. A word's children are its dependents.

    `symbol` is a column, such as "form", "lemma" or "upos". `target` is a column too, which gives each word a
    target; or the key of a comment such as `# sentiment = good`, which gives the sentence one.
    """
    whole = text if isinstance(text, str) else "\n".join(line.rstrip("\n") for line in text)
    return read_conllu(whole, symbol, target, lowercase, arity, "Line")[0]


def columns_of(text: str) -> tuple[str, ...]:
    """Name the columns of a text in CoNLL-U or CoNLL-U Plus. Any other text has none."""
    if named := _OWN_COLUMNS.match(text):
        return tuple(named[1].lower().split())
    return _COLUMNS if _FIRST_WORD.match(text) else ()


def read_conllu(
    text: str, symbol: str, target: str | None, lowercase: bool, arity: int | None, line_word: str
) -> tuple[Forest, list[int]]:
    """Return the forest, and the number of each word in its sentence, with heads before their dependents."""
    symbol, target = symbol.lower(), target and target.lower()
    columns = columns_of(text) or _COLUMNS
    for needed in (symbol, "head"):
        if needed not in columns:
            raise InputError(f"CoNLL-U has no column {needed!r}. It has {', '.join(columns)}.")
    if symbol == target:
        raise InputError(f"The column {symbol} cannot be both the symbol and the target.")
    text, numbers = unicodedata.normalize("NFC", text), []

    def expand(word: _Word) -> Expansion:
        numbers.append(word.number)
        name = word.cells.get(symbol)
        return name.lower() if name and lowercase else name, word.children, word.target

    roots = (
        _tree(words, comments, target, line_word) for words, comments in _sentences(text, columns, line_word)
    )
    return unfold(roots, expand, lambda _, path: f"{line_word} {path[-1].line}", arity), numbers


def _sentences(
    text: str, columns: tuple[str, ...], line_word: str
) -> Iterator[tuple[list[_Word], dict[str, str]]]:
    words, comments = list[_Word](), dict[str, str]()
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if not line.strip():
            if words:
                yield words, comments
                words, comments = [], {}
        elif line.startswith("#") and not words:
            if comment := _COMMENT.match(line):
                comments[comment[1].strip().lower()] = comment[2].strip()
        elif len(cells := [cell.strip(" \r") for cell in line.rstrip().split("\t")]) != len(columns):
            cause = f"a word has {len(columns)} cells with tabs between them, and this line has {len(cells)}"
            hint = ". Comments go before a sentence, after an empty line" if line.startswith("#") else ""
            raise InputError(f"{line_word} {number}: {cause}{hint}.")
        elif (named := dict(zip(columns, cells, strict=True))).get("id") in (None, str(len(words) + 1)):
            words.append(_Word(number, len(words) + 1, named))
        elif not _NOT_A_WORD.fullmatch(named["id"]):
            cause = f"expected word {len(words) + 1}, but found {reprlib.repr(named['id'])}"
            raise InputError(f"{line_word} {number}: {cause}. An empty line ends a sentence.")


def _tree(words: list[_Word], comments: dict[str, str], target: str | None, line_word: str) -> _Word:
    """Join the words to their heads. Several roots, as older treebanks have, get a node above them."""
    top = _Word(words[0].line, 0, {})
    heads = {str(word.number): word for word in [top, *words]}
    for word in words:
        if (head := word.cells["head"]) not in heads:
            cause = (
                f"the head must be 0 or one of the sentence's {len(words)} words, not {reprlib.repr(head)}"
            )
            raise InputError(f"{line_word} {word.line}: {cause}.")
        heads[head].children.append(word)
        if (given := word.cells.get(target or "", "")) not in ("_", ""):
            word.target = given
    reached = [top]
    for word in reached:
        reached += word.children
    if len(reached) <= len(words):
        first = min(word.line for word in set(words).difference(reached))
        raise InputError(f"{line_word} {first}: this word's heads lead into a cycle, and never to the root.")
    root = top.children[0] if len(top.children) == 1 else top
    if target is not None and target not in words[0].cells:
        root.target = comments.get(target) or None
    return root
