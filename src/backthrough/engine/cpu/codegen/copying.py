"""Copy, add and transpose matrices of any size, touching nothing outside them."""

from backthrough.engine.cpu.codegen.builder import Code, Number, Val
from backthrough.engine.cpu.codegen.products import Rows


def copy(code: Code, into: Rows, source: Rows, rows: Number, columns: Number, *, add: bool = False) -> None:
    """into = source, or into += source."""
    _copy(code, add, *into, *source, rows, columns)


def _copy(code: Code, add: bool, *arguments: Number) -> None:
    def copy_matrix(
        code: Code, into: Val, step: Val, source: Val, source_step: Val, rows: Val, columns: Val
    ) -> None:
        def move(column: Val, count: Val | None) -> None:
            value, address = (
                code.load(source + (row * source_step + column), count),
                into + (row * step + column),
            )
            code.store(address, value + code.load(address, count) if add else value, count)

        whole = columns // code.lanes * code.lanes
        with code.loop(0, rows) as row:
            with code.loop(0, whole, code.lanes) as column:
                move(column, None)
            with code.when(whole < columns):
                move(whole, columns - whole)

    code.call(("copy", add), copy_matrix, *arguments)


def transpose(code: Code, into: Rows, source: Rows, rows: int, columns: int, *, add: bool = False) -> None:
    """into = sourceᵀ, or into += sourceᵀ. The source has `rows` and `columns`."""

    def transpose_matrix(
        code: Code, into: Val, step: Val, source: Val, source_step: Val, rows: Val, columns: Val
    ) -> None:
        n = code.lanes
        square = code.stack(code.real, n * n)
        square.raw.align = code.target.float_bytes * n
        with code.loop(0, rows, n) as row, code.loop(0, columns, n) as column:
            height, width = (rows - row).at_most(n), (columns - column).at_most(n)
            corner = into + (column * step + row)
            # Past the last row, read that row again.
            starts = [source + ((row + i).at_most(rows - 1) * source_step + column) for i in range(n)]
            vectors = [code.load(start, width) for start in starts]
            for start in starts:
                code.prefetch(start + n * source_step)  # The hardware does not follow so many rows.
            for _ in range(n.bit_length() - 1):  # log₂ n perfect shuffles transpose a square
                vectors = [
                    code.shuffle(
                        vectors[i], vectors[i + n // 2], [half + j // 2 + j % 2 * n for j in range(n)]
                    )
                    for i in range(n // 2)
                    for half in (0, n // 2)
                ]
            # A whole square goes straight to its place.
            direct = (height + width).equals(0 if add else 2 * n)
            target, stride = direct.select(corner, square), direct.select(step, n)
            for i, vector in enumerate(vectors):
                code.store(target + stride * i, vector)
            with code.when(direct ^ 1):
                _copy(code, add, corner, step, square, n, width, height)

    code.call(("transpose", add), transpose_matrix, *into, *source, rows, columns)


def clear(code: Code, start: Val, count: Number) -> None:
    """Zero `count` floats, which make whole vectors."""
    with code.loop(0, count, code.lanes) as at:
        code.store(start + at, code.vector(0))
