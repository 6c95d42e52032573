"""These formulas, in PyTorch, write an operator with those that the graph has, and so get its gradient too.

Each takes its operator's arguments under ATen's names. It returns a tensor or a list of them, with None for a result
that the kernels do not make. What it assumes of the data it must `require`.
"""
