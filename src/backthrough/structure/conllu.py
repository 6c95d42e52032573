"""CoNLL-U, the format of Universal Dependencies, has a line for each word, which names the word's head."""

import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from backthrough.errors import InputError
from backthrough.structure.forest import Forest
from backthrough.structure.unfolding import Expansion, unfold

COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_HEAD = COLUMNS.index("head")
_NOT_A_WORD = re.compile(
    r"[0-9]+[-.][0-9]+"
)  # A token that spans words, and an empty node, are outside the tree.
_COMMENT = re.compile(r"#([^=]*)=(.*)")


@dataclass(eq=False)
class _Word:
    line: int
    number: int  # It is 0 for the node above the roots.
    cells: list[str]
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


def read_conllu(
    text: str, symbol: str, target: str | None, lowercase: bool, arity: int | None, line_word: str
) -> tuple[Forest, list[int]]:
    """Return the forest, and the number of each word in its sentence, with heads before their dependents."""
    symbol, target = symbol.lower(), target and target.lower()
    if symbol not in COLUMNS:
        raise InputError(f"CoNLL-U has no column {symbol!r}. It has {', '.join(COLUMNS)}.")
    if symbol == target:
        raise InputError(f"The column {symbol} cannot be both the symbol and the target.")
    text, numbers = unicodedata.normalize("NFC", text), []

    def expand(word: _Word) -> Expansion:
        numbers.append(word.number)
        name = word.cells[COLUMNS.index(symbol)] if word.cells else None
        return name.lower() if name and lowercase else name, word.children, word.target

    roots = (_tree(words, comments, target, line_word) for words, comments in _sentences(text, line_word))
    return unfold(roots, expand, lambda _, path: f"{line_word} {path[-1].line}", arity), numbers


def _sentences(text: str, line_word: str) -> Iterator[tuple[list[_Word], dict[str, str]]]:
    words, comments = list[_Word](), dict[str, str]()
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if not line.strip():
            if words:
                yield words, comments
                words, comments = [], {}
        elif line.startswith("#") and not words:
            if comment := _COMMENT.match(line):
                comments[comment[1].strip().lower()] = comment[2].strip()
        elif len(cells := [cell.strip(" \r") for cell in line.rstrip().split("\t")]) != len(COLUMNS):
            cause = f"a word has {len(COLUMNS)} cells with tabs between them, and this line has {len(cells)}"
            hint = ". Comments go before a sentence, after an empty line" if line.startswith("#") else ""
            raise InputError(f"{line_word} {number}: {cause}{hint}.")
        elif cells[0] == str(len(words) + 1):
            words.append(_Word(number, len(words) + 1, cells))
        elif not _NOT_A_WORD.fullmatch(cells[0]):
            cause = f"expected word {len(words) + 1}, but found {reprlib.repr(cells[0])}"
            raise InputError(f"{line_word} {number}: {cause}. An empty line ends a sentence.")


def _tree(words: list[_Word], comments: dict[str, str], target: str | None, line_word: str) -> _Word:
    """Join the words to their heads. Several roots, as older treebanks have, get a node above them."""
    top = _Word(words[0].line, 0, [])
    heads = {str(word.number): word for word in [top, *words]}
    for word in words:
        if (head := word.cells[_HEAD]) not in heads:
            cause = (
                f"the head must be 0 or one of the sentence's {len(words)} words, not {reprlib.repr(head)}"
            )
            raise InputError(f"{line_word} {word.line}: {cause}.")
        heads[head].children.append(word)
        if target in COLUMNS and (given := word.cells[COLUMNS.index(target)]) not in ("_", ""):
            word.target = given
    reached = [top]
    for word in reached:
        reached += word.children
    if len(reached) <= len(words):
        first = min(word.line for word in set(words).difference(reached))
        raise InputError(f"{line_word} {first}: this word's heads lead into a cycle, and never to the root.")
    root = top.children[0] if len(top.children) == 1 else top
    if target is not None and target not in COLUMNS:
        root.target = comments.get(target) or None
    return root
