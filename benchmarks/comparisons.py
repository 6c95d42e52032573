"""Time whole default comparisons beside the last release's, and set their scores side by side.

    python benchmarks/comparisons.py data/text/values_2000.csv.gz [--only demo text]

Each version first runs the job for one epoch, off the clock, so that its kernels and its Python are compiled.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import release


def run(source: Path, arguments: list[str], cache: str) -> tuple[float, dict]:
    """Return the seconds from start to exit, and the results."""
    environment = os.environ | {"PYTHONPATH": str(source), "BACKTHROUGH_CACHE": cache}
    for name in "OMP_WAIT_POLICY", "PYTHONDONTWRITEBYTECODE":  # Users set neither.
        environment.pop(name, None)
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "backthrough", *arguments, "--out", out]
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
        return time.perf_counter() - started, json.loads(Path(out, "results.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("values")
    parser.add_argument("--only", nargs="+", default=["demo", "text"])
    given = parser.parse_args()
    text = ["compare", "text", given.values, "--text", "Premise", "--group", "Conclusion"]
    jobs = {"demo": (["demo"], [], "mae"), "text": (text, ["--folds", "2"], "macro_f1")}
    sources = {release.COMMIT: release.source("backthrough"), "now": Path(__file__).parents[1] / "src"}
    for name in given.only:
        (arguments, brief, metric), seconds = jobs[name], []
        for version, source in sources.items():
            with tempfile.TemporaryDirectory() as cache:
                run(source, [*arguments, *brief, "--epochs", "1", "--seeds", "1"], cache)
                took, results = run(source, arguments, cache)
            seconds.append(took)
            scores = ", ".join(
                f"{model} {each['test'][metric]:.4g}" for model, each in results["models"].items()
            )
            print(
                f"{name}, {version}: {took:.1f} s; best {results['best']}; {metric} {scores}",
                flush=True,
            )
        print(f"{name}: {seconds[1] / seconds[0]:.2f} of the release's time")


if __name__ == "__main__":
    main()
