"""Cells: equations only, one file a family."""

from backthrough.cells.base import CANDIDATE, Cell, observe
from backthrough.cells.deltanet import DeltaNet
from backthrough.cells.elman import RNN
from backthrough.cells.gru import GRU, ChoGRU
from backthrough.cells.lru import LRU
from backthrough.cells.lstm import LSTM, Peephole
from backthrough.cells.mamba import Mamba
from backthrough.cells.mingru import MinGRU
from backthrough.cells.xlstm import MLSTM, SLSTM

CELLS: dict[str, type[Cell]] = {
    "rnn": RNN,
    "lstm": LSTM,
    "gru": GRU,
    "peephole": Peephole,
    "gru-cho": ChoGRU,
    "mingru": MinGRU,
    "lru": LRU,
    "slstm": SLSTM,
    "mlstm": MLSTM,
    "mamba": Mamba,
    "deltanet": DeltaNet,
}

__all__ = ["CANDIDATE", "CELLS", "GRU", "LSTM", "RNN", "Cell", "ChoGRU", "Peephole", "observe"]
