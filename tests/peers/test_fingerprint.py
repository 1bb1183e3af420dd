"""The rerun fingerprint changes with every input that can affect a release, and nothing else."""

import os
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from federations import make_jobs

import peerfit.cli.main
import peerfit.workflows.site_training  # noqa: F401
from peerfit.datasets.builtin import load_wdbc
from peerfit.datasets.table import Parser
from peerfit.peers import fingerprint
from peerfit.peers.fingerprint import compute_run_fingerprint

PRINT_ROUNDING_SIGNATURE = """
from peerfit.peers.fingerprint import _compute_rounding_signature
print(_compute_rounding_signature().hex())
"""


def test_fingerprint_covers_the_federation_rows_labels_and_version(monkeypatch):
    dataset = load_wdbc()
    reversed_features = dataset.features.take_rows(slice(None, None, -1))
    fingerprints = [
        compute_run_fingerprint(b"file", dataset),
        compute_run_fingerprint(b"another", dataset),
        compute_run_fingerprint(b"file", dataset.take_rows(slice(1, None))),
        compute_run_fingerprint(b"file", dataset.mask_labels(slice(1))),
        compute_run_fingerprint(b"file", replace(dataset, features=reversed_features)),
    ]
    assert compute_run_fingerprint(b"file", replace(dataset, source="moved.csv")) == fingerprints[0]
    monkeypatch.setattr(fingerprint, "version", lambda _: "another")
    fingerprints.append(compute_run_fingerprint(b"file", dataset))
    assert len(set(fingerprints)) == len(fingerprints)


def test_fingerprint_covers_every_input_of_a_job_and_no_key():
    dataset = load_wdbc()
    job, other_job = make_jobs([dataset, dataset])
    first_column, *other_columns = dataset.features.columns
    row_indices = np.arange(dataset.row_count)

    def replace_first_column(**changes):
        columns = (replace(first_column, **changes), *other_columns)
        features = replace(dataset.features, columns=columns)
        return replace(job, data=replace(dataset, features=features))

    def compute_job_fingerprint(job):
        return compute_run_fingerprint(b"file", *job.get_inputs())

    different_jobs = [
        job,
        other_job,
        replace(job, test_mask=row_indices < 1),
        replace(job, test_mask=row_indices < 2),
        replace(job, needs_site_model=not job.needs_site_model),
        replace_first_column(name="renamed"),
        replace_first_column(parser=Parser(unit="mm")),
    ]
    equivalent_job = replace(
        job,
        data=replace(dataset, source="moved.csv", line_numbers=row_indices, notes=("A note.",)),
        credentials=other_job.credentials,
        noise_secret=bytes(32),
        entropy=bytes(32),
    )
    assert compute_job_fingerprint(equivalent_job) == compute_job_fingerprint(job)
    assert len(set(map(compute_job_fingerprint, different_jobs))) == len(different_jobs)


def test_fingerprint_covers_the_source_of_every_loaded_module():
    loaded_files = {
        Path(module.__file__).resolve()
        for name, module in list(sys.modules.items())
        if name.startswith("peerfit.") and getattr(module, "__file__", None)
    }
    assert {"cli", "peers", "workflows"} <= {path.parent.name for path in loaded_files}
    assert loaded_files <= {path.resolve() for path in fingerprint._find_source_files()}


def test_fingerprint_covers_the_version_of_each_requirement_but_no_extra(monkeypatch):
    requirements = ["pyarrow>=27", "scikit-learn[alldeps]>=1.10", 'ruff; extra == "lint"']
    versions = {"peerfit": "1", "pyarrow": "1", "scikit-learn": "1", "ruff": "1"}
    monkeypatch.setattr(fingerprint, "requires", lambda _: requirements)
    monkeypatch.setattr(fingerprint, "version", versions.__getitem__)
    for name in versions:
        previous = compute_run_fingerprint(b"file")
        versions[name] = "2"
        assert (compute_run_fingerprint(b"file") == previous) == (name == "ruff")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Prescott is an x86 kernel.")
@pytest.mark.parametrize(
    ("environment", "is_identical"), [({}, True), ({"OPENBLAS_CORETYPE": "Prescott"}, False)]
)
def test_rounding_signature_depends_on_the_blas_kernel(environment, is_identical):
    command = [sys.executable, "-c", PRINT_ROUNDING_SIGNATURE]
    signature = subprocess.check_output(command, env=os.environ | environment, text=True).strip()
    assert (signature == fingerprint._compute_rounding_signature().hex()) == is_identical
