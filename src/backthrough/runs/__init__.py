"""The run folder: write it, resume it, load it, predict and export from it."""

from backthrough.runs.folder import RunFolder
from backthrough.runs.manifest import Manifest
from backthrough.runs.results import FitKey
from backthrough.runs.run import Run, load

__all__ = ["FitKey", "Manifest", "Run", "RunFolder", "load"]
