"""Terms such as `f(X,g(a,Y))`, read and written."""

import re
import reprlib
from collections.abc import Callable, Iterable
from itertools import islice

from backthrough.errors import InputError
from backthrough.structure import limits
from backthrough.structure.forest import Forest
from backthrough.structure.merging import Merger

# Lists and sets are not terms. Were their brackets part of a symbol, `f([a,b])` would be misread.
_RESERVED = frozenset("[]{};")
_PLAIN = r"""[^\s(),\[\]{};'"][^\s(),\[\]{};]*"""
_TOKEN = re.compile(rf"""{_PLAIN}|'(?:[^']|'')*+'|"(?:[^"]|"")*+"|\S""")
_MARKS = frozenset("(),'\"") | _RESERVED


class _Fault(Exception):
    def __init__(self, token: int, cause: str) -> None:
        self.token, self.cause = token, cause


def from_terms(terms: Iterable[str] | str, *, arity: int | None = None) -> Forest:
    """Read terms such as `f(X,g(a,Y))`. A symbol that holds spaces or punctuation goes in quotes.

    A node with more than `arity` children is refused, with its place.
    """
    return read_terms([terms] if isinstance(terms, str) else list(terms), arity, lambda at: f"Term {at + 1}")


def read_terms(terms: list[str], arity: int | None, where: Callable[[int], str]) -> Forest:
    """`where` names a term's place in a refusal."""
    for at, term in enumerate(terms):
        if not isinstance(term, str):
            raise InputError(f"{where(at)} must be text such as 'f(a,b)', not {reprlib.repr(term)}.")
    limits.check_nodes(sum(1 + term.count("(") + term.count(",") for term in terms))
    merger = Merger()
    for at, term in enumerate(terms):
        try:
            merger.finish_structure(_parse([*_TOKEN.findall(term), ""], merger, arity))
        except _Fault as fault:
            match = next(islice(_TOKEN.finditer(term), fault.token, None), None)
            position = match.start() if match else len(term)
            raise InputError(f"{where(at)}, position {position + 1}: {fault.cause}.") from None
    return merger.forest()


def _parse(tokens: list[str], merger: Merger, arity: int | None) -> int:
    """The root's node. The last token is empty."""
    unclosed: list[tuple[int, list[int]]] = []  # each functor's token, and its children so far
    at = 0
    while True:
        if not tokens[at] or tokens[at] in _MARKS:
            raise _unexpected(tokens, at, "a symbol", unclosed)
        if tokens[at + 1] == "(" and tokens[at + 2] != ")":
            if len(unclosed) >= limits.MOST_DEPTH:
                raise _Fault(at, limits.TOO_DEEP)
            unclosed.append((at, []))
            at += 2
            continue
        node = merger.node(_unquoted(tokens[at]))
        at += 3 if tokens[at + 1] == "(" else 1
        while unclosed and tokens[at] == ")":
            functor, children = unclosed.pop()
            if arity is not None and len(children) >= arity:
                raise _Fault(functor, limits.too_many_children(len(children) + 1, arity))
            node = merger.node(_unquoted(tokens[functor]), [*children, node])
            at += 1
        if tokens[at] != ("," if unclosed else ""):
            raise _unexpected(tokens, at, "',' or ')'" if unclosed else "the end of the term", unclosed)
        if not unclosed:
            return node
        unclosed[-1][1].append(node)
        at += 1


def _unexpected(tokens: list[str], at: int, wanted: str, unclosed: list[tuple[int, list[int]]]) -> _Fault:
    token = tokens[at]
    if not token and unclosed:
        return _Fault(unclosed[-1][0] + 1, "this '(' is never closed")
    if not token:
        return _Fault(at, "the term is empty")
    if token == ")" and not unclosed:
        return _Fault(at, "this ')' closes nothing")
    if token in ("'", '"') and wanted == "a symbol":
        return _Fault(at, "this quote is never closed")
    hint = "" if token in ("(", ")", ",") else ". Put a symbol that holds spaces or punctuation in quotes"
    return _Fault(at, f"expected {wanted}, as in f(a,b), but found {reprlib.repr(token)}{hint}")


def _unquoted(token: str) -> str:
    quote = token[0]
    return token[1:-1].replace(quote * 2, quote) if quote in "'\"" else token


def spelled(symbol: str) -> str:
    """A symbol as a term must have it."""
    return symbol if re.fullmatch(_PLAIN, symbol) else "'" + symbol.replace("'", "''") + "'"
