"""JSON and safetensors files that appear whole or not at all, and that show when they are damaged."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from backthrough.errors import InputError
from backthrough.files import checksum, read_plain, write_whole
from backthrough.memory import refusing_exhaustion
from backthrough.tasks import Arrays
from backthrough.version import __version__

FORMAT = 3
SIGNATURE = "backthrough"
REMEDY = "Delete it if it is there, and repeat the comparison's command to make it again."


@contextmanager
def distrusting(path: Path) -> Iterator[None]:
    """Turn any failure in the use of stored values into a refusal that names where they came from.

    Anyone can recompute a checksum, so it shows only that no accident has happened.
    """
    try:
        with refusing_exhaustion(f"Using {path}", "Try less data at a time."):
            yield
    except (InputError, OSError):
        raise
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or holds values that Backthrough {__version__} cannot use "
            f"({type(error).__name__}: {str(error)[:300]})."
        ) from error


def write_document(path: Path, values: Mapping[str, Any], arrays: Arrays | None = None) -> None:
    """Write `values` as JSON, with NaN as null, and any `arrays` as safetensors beside it.

    The JSON goes last and holds both checksums, so the pair counts only once it is complete.
    """
    document = {"format": FORMAT, **_plain(values), "written_by": f"{SIGNATURE} {__version__}"}
    if arrays is not None:
        # safetensors copies an array's memory as it lies, whatever its strides.
        content = safetensors.numpy.save({name: np.asarray(a, order="C") for name, a in arrays.items()})
        write_whole({arrays_path(path): content})
        document["arrays_sha256"] = hashlib.sha256(content).hexdigest()
    document["sha256"] = checksum(document)
    write_whole({path: json.dumps(document, indent=1, allow_nan=False).encode() + b"\n"})


def read_document(path: Path, remedy: str = REMEDY) -> dict[str, Any]:
    """The values that `write_document` wrote."""
    damaged = InputError(f"{path} is damaged. {remedy}")
    content = _read(path, remedy)
    try:
        document: dict[str, Any] = msgspec.convert(json.loads(content), dict)
        newer = msgspec.convert(document.get("format"), int) > FORMAT
        intact = document.pop("sha256", None) == checksum(document)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise damaged from error
    if newer:
        raise InputError(
            f"{path} is in run format {document['format']}, which is newer than the format {FORMAT} "
            f"that Backthrough {__version__} reads. Upgrade Backthrough."
        )
    if not intact:
        raise damaged
    return document


def read_arrays(path: Path, document: Mapping[str, Any]) -> Arrays:
    """The arrays beside the document at `path`."""
    content = _read(arrays_path(path), REMEDY)
    if hashlib.sha256(content).hexdigest() != document["arrays_sha256"]:
        raise InputError(f"{arrays_path(path)} is damaged. {REMEDY}")
    return safetensors.numpy.load(content)


def arrays_path(path: Path) -> Path:
    return path.with_suffix(".safetensors")


def _read(path: Path, remedy: str) -> bytes:
    try:
        return read_plain(path)
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. {remedy}") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
