"""Print a pip constraint for each lower bound in pyproject.toml, leaving out the packages that are named.

python scripts/lowest_versions.py [PACKAGE ...]
"""

import re
import sys
import tomllib
from pathlib import Path

FOR_DEVELOPERS = ("test", "dev", "studies", "benchmarks")
PINNED_BY_PYTORCH = ("gpu",)


def lowest_versions() -> dict[str, str]:
    """Map each library that a user may install to its lower bound. One without a bound is an error."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    left_out = FOR_DEVELOPERS + PINNED_BY_PYTORCH
    extras = [group for name, group in project["optional-dependencies"].items() if name not in left_out]
    versions = {}
    for requirement in sum(extras, project["dependencies"]):
        if not (bound := re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement)):
            sys.exit(f"{requirement} has no lower bound in pyproject.toml.")
        versions[bound[1]] = bound[2]
    return versions


if __name__ == "__main__":
    for name, version in lowest_versions().items():
        if name not in sys.argv[1:]:
            print(f"{name}=={version}")
