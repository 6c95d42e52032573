"""Labelling recursive auto-associative memory: the folding encoder, trained without BPTS."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from backthrough.engine.layout import NONE
from backthrough.errors import InputError
from backthrough.structure.forest import Forest
from backthrough.structure.recursive import Recursive
from backthrough.structure.terms import spelled


class LRAAM(Recursive):
    """The folding encoder, and a decoder from a node's code back to [symbol; c1 … ck].

    It is called as `Recursive` is, but a gradient stops at the node where it enters: the children's codes
    count as data. What ties the codes together is `reconstruction_error`, which belongs in the loss. Keep `x`
    fixed, such as one-hot rows, or the symbols are free to become alike.
    """

    def __init__(self, input_size: int, hidden_size: int, arity: int = 2) -> None:
        super().__init__("rnn", input_size, hidden_size, arity)
        self.parts = [input_size, arity * hidden_size, arity]  # the last says which children are there
        self.decoder = nn.Linear(hidden_size, sum(self.parts))

    def reconstruction_error(self, forest: Forest, x: Tensor) -> Tensor:
        """The squared error of the decoder, summed over its outputs and averaged over the distinct nodes."""
        codes, wanted = self._encode(forest, x)
        error: Tensor = (self.decoder(codes) - wanted).square().sum(1).mean()
        return error

    @torch.no_grad()
    def decode(
        self, codes: Tensor, x: Tensor, vocabulary: Sequence[str], most_nodes: int = 1000
    ) -> list[str]:
        """The term that each code stands for. `x` has a row for each symbol in `vocabulary`.

        A node with no symbol is written `_`. A poor code may unfold for ever, so after `most_nodes` the rest
        of a term is written `…`.
        """
        if x.shape != (len(vocabulary), self.cell.input_size):
            raise InputError(
                f"x must have a row for each of the {len(vocabulary)} symbols in the vocabulary."
            )
        known, names = torch.cat([x, x.new_zeros(1, x.shape[1])]), [*map(spelled, vocabulary), "_"]
        return [self._term(code, known, names, most_nodes) for code in codes]

    def _term(self, code: Tensor, known: Tensor, names: list[str], budget: int) -> str:
        written: list[str] = []
        pending: list[Tensor | str] = [code]
        while pending:
            item = pending.pop()
            if isinstance(item, str) or budget <= 0:
                written.append(item if isinstance(item, str) else "…")
                continue
            budget -= 1
            symbol, below, present = self.decoder(item).split(self.parts)
            written.append(names[int((known - symbol).square().sum(1).argmin())])
            if len(children := below.view(self.parts[-1], -1)[present > 0]):
                inside = [part for child in children for part in (",", child)][1:]
                pending += reversed(["(", *inside, ")"])
        return "".join(written)

    def _states(self, forest: Forest, x: Tensor) -> Tensor:
        return self._encode(forest, x)[0]

    def _encode(self, forest: Forest, x: Tensor) -> tuple[Tensor, Tensor]:
        """Every node's code, one step from its input; and what the decoder should make of it."""
        with torch.no_grad():
            codes = super()._states(forest, x)
        levels = forest.levels
        places = levels.in_places(levels.children, self.parts[-1])
        rows, children = (torch.from_numpy(each).to(x.device) for each in (levels.inputs, places))
        # NONE reads the row of zeros at the end.
        symbols, below = (nn.functional.pad(t, (0, 0, 0, 1))[at] for t, at in ((x, rows), (codes, children)))
        present = torch.where(children == NONE, -1, 1)
        return self.cell(symbols, below.unbind(1)), torch.cat(
            [symbols.detach(), below.flatten(1), present], 1
        )
