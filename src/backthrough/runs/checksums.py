"""Checksums of what a run was made from, by which a repeated command is told from a new one."""

import hashlib
import inspect
import os
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import joblib
import pandas as pd

from backthrough.errors import InputError
from backthrough.files import files_below

UNREPEATABLE = "pipe:"
"""Starts the stand-in for the checksum of a stream, which can be read only once."""


def data_checksum(data: Any, suffixes: Collection[str] = ()) -> str:
    """Of a file, a folder, a DataFrame or any other object. Only content counts, so files may move.

    With `suffixes`, a folder counts by the content and the relative paths of such files at any depth.
    """
    if isinstance(data, pd.DataFrame):
        hashable = data.apply(lambda column: column.map(repr) if column.dtype == object else column)
        rows = pd.util.hash_pandas_object(hashable, categorize=False).to_numpy()
        return hashlib.sha256(repr(list(data.columns)).encode() + rows.tobytes()).hexdigest()
    if not isinstance(data, str | os.PathLike):
        return str(joblib.hash(data, hash_name="sha1"))
    path = Path(data).expanduser()
    try:
        if path.is_file():
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        if path.is_dir() and suffixes:
            named = [
                (each.relative_to(path).parts, data_checksum(each)) for each in files_below(path, suffixes)
            ]
            return hashlib.sha256(ascii(named).encode()).hexdigest()
        if path.is_dir():
            files = sorted(each for each in path.iterdir() if each.is_file() and each.name[0] != ".")
            return hashlib.sha256("".join(map(data_checksum, files)).encode()).hexdigest()
        if path.exists():
            return UNREPEATABLE + uuid.uuid4().hex
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return os.fspath(data)  # such as the name of a model on a hub


def code_checksum(cell: type) -> str:
    """Of a cell's own classes, and of the constants, functions and classes of their files that they use."""
    libraries = ("backthrough", "torch", "abc", "builtins", "typing")
    modules = {each.__module__ for each in cell.__mro__ if each.__module__.partition(".")[0] not in libraries}
    return hashlib.sha256("\n".join(_texts(cell, modules, set())).encode()).hexdigest()


def _texts(value: Any, modules: set[str], seen: set[int]) -> Iterator[str]:
    """What defines `value`, as far as it was written in `modules`."""
    if isinstance(value, int | float | str):
        yield repr(value)
    elif isinstance(value, staticmethod | classmethod):
        yield from _texts(value.__func__, modules, seen)
    elif isinstance(value, property):
        yield from _texts(value.fget, modules, seen)
    elif isinstance(value, tuple):
        for item in value:
            yield from _texts(item, modules, seen)
    elif callable(value) and hasattr(value, "__name__") and id(value) not in seen:
        seen.add(id(value))
        if getattr(value, "__module__", None) not in modules:
            yield value.__name__
        elif isinstance(value, type):
            members = [member for name, member in vars(value).items() if name[:2] != "__" or callable(member)]
            yield from _texts((*value.__bases__, *members), modules, seen)
        elif isinstance(function := inspect.unwrap(value), FunctionType):
            yield _source(function)
            yield from _texts(_used_by(function), modules, seen)


def _used_by(function: FunctionType) -> tuple[Any, ...]:
    names = [name for code in _nested(function.__code__) for name in code.co_names]
    return (
        *(function.__globals__[name] for name in names if name in function.__globals__),
        *(variable.cell_contents for variable in function.__closure__ or ()),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    )


def _source(function: FunctionType) -> str:
    try:
        return inspect.getsource(function)
    except OSError:  # typed at a prompt. Bytecode serves, though it differs between versions of Python
        return repr(
            [
                (code.co_code, code.co_names, [c for c in code.co_consts if isinstance(c, int | float | str)])
                for code in _nested(function.__code__)
            ]
        )


def _nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the lambdas and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
