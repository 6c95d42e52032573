"""Train on the syntax tree of every function of Python's standard library, its own tests aside.

    python benchmarks/trees_stdlib.py [--cells child-sum,gru]

The target is whether a function's name begins with an underscore. The trees hold no identifiers.
"""

import argparse
import ast
import sysconfig
import tempfile
import time
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path

import backthrough as bt

NOT_THE_LIBRARY = {"site-packages", "test", "tests", "idle_test"}


def functions() -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef]:
    root = Path(sysconfig.get_path("stdlib"))
    for path in sorted(root.rglob("*.py")):
        if NOT_THE_LIBRARY.isdisjoint(path.relative_to(root).parts):
            with tokenize.open(path) as file:
                nodes = ast.walk(ast.parse(file.read()))
            yield from (node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cells", default="child-sum")
    options = parser.parse_args()
    found = list(functions())
    forest = bt.structure.from_ast(found, names=False).with_targets(each.name[0] == "_" for each in found)
    print(f"{len(forest):,} functions, {sum(forest.sizes):,.0f} nodes, up to {forest.arity} children")
    warnings.filterwarnings("error", "Running on the reference loop")
    with tempfile.TemporaryDirectory() as out:
        started = time.process_time()
        run = bt.compare_trees(forest, cells=options.cells, seeds=1, out=out, threads=1, quiet=True)
        print(run.scores.round(3), run.verdict, f"{time.process_time() - started:.0f} CPU seconds", sep="\n")


if __name__ == "__main__":
    main()
