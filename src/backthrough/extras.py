"""Optional libraries come as extras, and this module says how to install one."""

import json
import os
import shlex
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname


def how_to_install(extra: str) -> str:
    """Give the pip command that adds an extra from the place that this installation came from.

    The package is not on PyPI, so its bare name could fetch a stranger's package.
    """
    origin = _origin()
    url = origin.get("url", "")
    if source := origin.get("vcs_info"):
        url = f"{source['vcs']}+{url}@{source['commit_id']}"
    if url.startswith("file:"):
        if (path := Path(url2pathname(urlsplit(url).path))).exists():
            editable = "--editable " if origin.get("dir_info", {}).get("editable") else ""
            return f"pip install {editable}{_for_shell(f'{path}[{extra}]')}"
    elif url:
        return f"pip install {_for_shell(f'backthrough[{extra}] @ {url}')}"
    return f'pip install ".[{extra}]" in a clone of Backthrough'


def _origin() -> dict[str, Any]:
    """Read the installer's record of where the package came from (PEP 610), which may be absent."""
    try:
        record = metadata.distribution("backthrough").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        record = None
    return dict(json.loads(record or "{}"))


def _for_shell(argument: str) -> str:
    return f'"{argument}"' if os.name == "nt" else shlex.quote(argument)
