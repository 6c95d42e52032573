"""This cache keeps CPU kernels, and the outcomes of trials. A fault here only costs that work again."""

import hashlib
import os
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

_SEAL_BYTES = 32
_ENGINE = Path(__file__).parent


def folder() -> Path:
    return Path(os.environ.get("BACKTHROUGH_CACHE") or user_cache_path("backthrough")) / "kernels"


@cache
def _compiler_version() -> str:
    """The engine's source stands for its version, so that no edit can meet a stale kernel."""
    sources = sorted(_ENGINE.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    return digest.hexdigest()


def key(*parts: str) -> str:
    return hashlib.sha256(repr((_compiler_version(), parts)).encode()).hexdigest()


def _seal(key: str, machine_code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + machine_code).digest()


def read(key: str) -> bytes | None:
    try:
        stored = (folder() / key).read_bytes()
    except OSError:
        return None
    seal, machine_code = stored[:_SEAL_BYTES], stored[_SEAL_BYTES:]
    return machine_code if seal == _seal(key, machine_code) else None


def write(key: str, machine_code: bytes) -> None:
    draft = folder() / f"{uuid.uuid4().hex}.part"
    with suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(_seal(key, machine_code) + machine_code)
            draft.replace(folder() / key)
        finally:
            draft.unlink(missing_ok=True)
