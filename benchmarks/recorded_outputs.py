"""Check that a refactoring leaves seeded results identical, across models, splits and disclosures.

    python benchmarks/recorded_outputs.py record DIRECTORY [CASE...]    # before the change
    python benchmarks/recorded_outputs.py compare DIRECTORY [CASE...]   # after it

Rounding depends on the processor and the libraries, so records are valid on one machine only.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

# JSON keys that hold times, prose, or byte counts, which vary with the length of each signature.
IGNORED_KEYS = {"seconds", "notes", "bytes"}


@dataclass(frozen=True)
class Case:
    """The options of a command, and the parameters of the table that `make_table` gives it."""

    options: str
    target: str = "binary"
    row_count: int = 1500
    column_count: int = 8
    command: str = "simulate"


CASES = {
    "rows-additive": Case("--labelled 0.1"),
    "rows-pairs-anchors": Case("--labelled 0.1", "multiclass", 8000),
    "rows-triples": Case("", "normal", 5000),
    "rows-tweedie-id": Case("--id id", "skewed", 3000),
    "rows-screening": Case("--epsilon 43", "binary", 600, 420),
    "rows-trees-perceptron": Case("--epsilon 10 --peers 2 --test 0.05", "binary", 60_000, 5),
    "rows-trees-regression": Case("--epsilon 43 --peers 2", "normal", 4000, 5),
    "rows-min-peers": Case("--min-peers 3 --labelled 0.5"),
    "rows-sweep": Case("--sweep --peers 2", "binary", 400),
    "rows-open-classes": Case("--disclosure open", "multiclass"),
    "rows-open-id": Case("--disclosure open --id id --labelled 0.5", "skewed"),
    "columns-guarded": Case("--split columns --peers 3", "binary", 4000),
    "columns-dealer": Case("--split columns --peers 2 --labelled 0.3", "normal", 3000),
    "columns-open": Case("--split columns --peers 3 --disclosure open", "multiclass"),
    "hdssl": Case("--strategy hdssl --labelled 0.2", "binary", 600),
    "hdssl-paper": Case("--strategy hdssl --set solver=paper --set nodes=20", "normal", 300),
    "d-lapwnn": Case("--strategy d-lapwnn --labelled 0.2", "normal", 600),
    "dscn": Case("--strategy dscn --set nodes=15", "normal", 600),
    "dmt-scn": Case("--strategy dmt-scn --set nodes=15 --labelled 0.3", "multiclass", 600),
    "vdssl": Case("--split columns --strategy vdssl --labelled 0.2", "binary", 600),
    "audit-rows": Case("--peers 2", "binary", 80, 4, "audit"),
    "audit-hdssl": Case("--strategy hdssl --peers 2 --labelled 0.3", "binary", 60, 4, "audit"),
    "audit-columns": Case("--split columns --peers 3", "binary", 300, 6, "audit"),
}


def make_table(case: Case) -> pd.DataFrame:
    """Return numeric columns with an interaction and missing values, a category and a target."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(case.row_count, case.column_count))
    category = rng.integers(3, size=case.row_count)
    score = x[:, 0] + x[:, 1] * x[:, 2] + np.sign(x[:, 3]) + category / 2
    score += 0.3 * rng.normal(size=case.row_count)
    targets = {
        "binary": np.where(score > 0.5, "yes", "no"),
        "multiclass": np.array(["low", "medium", "high"])[np.digitize(score, [-0.5, 1.5])],
        "normal": score.round(3),
        "skewed": np.exp(score / 2).round(3),
    }
    x[rng.random(case.row_count) < 0.1, 1] = np.nan
    table = pd.DataFrame(x.round(3)).add_prefix("x")
    table["colour"] = np.array(["red", "green", "blue"])[category]
    table["target"] = targets[case.target]
    if "--id" in case.options:
        table["id"] = rng.integers(case.row_count // 2, size=case.row_count)
    return table


def run_peerfit(directory: Path, arguments: str) -> str:
    """Run a peerfit command in `directory`, and return its standard output."""
    command = [sys.executable, "-m", "peerfit.cli", *arguments.split()]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"peerfit {arguments} failed:\n{process.stderr}")
    return process.stdout


def compute_outputs(case: Case) -> dict[str, Any]:
    """Return the JSON output of `case`, and the hashes of the model and its predictions."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        make_table(case).to_csv(directory / "data.csv", index=False)
        arguments = f"{case.command} data.csv --target target --seed 1 --json {case.options}"
        if case.command == "audit":
            outputs = json.loads(run_peerfit(directory, arguments))
            # This attack's input includes one-time pads, which no seed fixes.
            outputs["attacks"] = [a for a in outputs["attacks"] if a["name"] != "label-reading"]
            return outputs
        arguments += " --out run --test-predictions test.csv"
        outputs = json.loads(run_peerfit(directory, arguments))
        outputs["sent"] = sorted(outputs["sent"])
        for name in ("run/model.safetensors", "test.csv"):
            outputs[name] = hashlib.sha256((directory / name).read_bytes()).hexdigest()
        return outputs


def iter_differences(expected: Any, actual: Any, path: str = "") -> Iterator[str]:
    """Yield a description of each value that differs between two JSON documents."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in sorted((expected.keys() | actual.keys()) - IGNORED_KEYS):
            expected_value = expected.get(key, "<absent>")
            yield from iter_differences(
                expected_value, actual.get(key, "<absent>"), f"{path}.{key}"
            )
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, values in enumerate(zip(expected, actual, strict=True)):
            yield from iter_differences(*values, f"{path}[{index}]")
    elif expected != actual:
        yield f"{path}: {expected!r:.70} -> {actual!r:.70}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("prefixes", nargs="*", help=f"of case names: {', '.join(CASES)}")
    arguments = parser.parse_args()
    names = [name for name in CASES if name.startswith(tuple(arguments.prefixes or [""]))]
    if not names:
        parser.error(f"No case name starts with {arguments.prefixes}.")
    arguments.directory.mkdir(parents=True, exist_ok=True)
    has_differences = False
    for name in names:
        start_time = time.perf_counter()
        outputs = compute_outputs(CASES[name])
        path = arguments.directory / f"{name}.json"
        if arguments.action == "record":
            path.write_text(json.dumps(outputs))
            print(f"{name}: stage {outputs.get('stage')}, {time.perf_counter() - start_time:.1f} s")
            continue
        differences = list(iter_differences(json.loads(path.read_text()), outputs))
        print(f"{name}: {len(differences)} differences", *differences[:8], sep="\n  ")
        has_differences |= bool(differences)
    sys.exit(has_differences)


if __name__ == "__main__":
    main()
