"""The run fingerprint: a hash of a run's inputs, source code and floating-point behaviour.

The privacy ledger compares fingerprints to recognise an identical rerun. A fingerprint depends on
the private rows, and is never sent to another peer.
"""

import hashlib
import platform
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, requires, version
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import numpy as np

from ..core.serialisation import pack_value
from ..core.threads import limit_blas_threads
from ..datasets.dataset import Dataset

PACKAGE_NAME = __name__.partition(".")[0]
# The directory that contains the subpackages. In a checkout, it contains other directories too.
SOURCE_ROOT = Path(__file__).parents[__name__.count(".") - 1]
# The shape of the fixed matrix from which the rounding signature is computed.
PROBE_MATRIX_SHAPE = (67, 131)


def compute_run_fingerprint(federation_digest: bytes, *inputs: object) -> bytes:
    """Return a SHA-256 hash of `federation_digest`, `inputs`, the program and the CPU's rounding.

    `inputs` are the values from `Job.get_inputs`. An option that affects neither `inputs` nor
    `federation_digest`, such as `--timeout`, does not change the fingerprint.
    """
    chunks = chain(
        _iter_program_bytes(), [_compute_rounding_signature()], *map(_serialise_input, inputs)
    )
    digest = hashlib.sha256(federation_digest)
    for chunk in chunks:
        digest.update(hashlib.sha256(chunk).digest())
    return digest.digest()


def _serialise_input(value: object) -> Iterator[bytes]:
    """Yield `value` as bytes.

    A dataset is serialised one column at a time to limit memory use, and without the fields that
    are used only in local messages.
    """
    if isinstance(value, Dataset):
        yield from map(pack_value, value.features.columns)
        features = replace(value.features, columns=())
        value = replace(value, features=features, source="", line_numbers=None, notes=())
    yield pack_value(value)


@limit_blas_threads()
def _compute_rounding_signature() -> bytes:
    """Return the results of fixed floating-point operations, which depend on the CPU's rounding.

    A rerun must detect a change in rounding before it starts. Otherwise, which noisy sum is the
    first to differ from the previous run would depend on the rows, and no noise would hide that.
    """
    probe_matrix = np.random.default_rng(0).random(PROBE_MATRIX_SHAPE)
    results = []
    for x in (probe_matrix, probe_matrix.astype(np.float32)):
        gram = x @ x.T
        eigenvectors = np.linalg.eigh(gram).eigenvectors
        results += [x.T @ gram, x @ x[0], eigenvectors, np.exp(x), np.log(x), np.cos(x)]
    return b"".join(result.tobytes() for result in results)


def _iter_program_bytes() -> Iterator[bytes]:
    """Yield the platform, the installed versions, and the path and content of each source file.

    The source is included because a checkout can change while its version number does not.
    """
    yield f"{platform.machine()} {platform.python_version()} {version(PACKAGE_NAME)}".encode()
    yield pack_value(_get_dependency_versions())
    for path in _find_source_files():
        yield path.relative_to(SOURCE_ROOT).as_posix().encode()
        yield path.read_bytes()


def _find_source_files() -> Iterator[Path]:
    """Yield the source files of each entry of `SOURCE_ROOT` that is installed with peerfit."""
    for path in sorted(SOURCE_ROOT.iterdir()):
        if not (path.stem.isidentifier() and find_spec(f"{PACKAGE_NAME}.{path.stem}")):
            continue
        if path.suffix == ".py":
            yield path
        else:
            yield from sorted(path.rglob("*.py"))


def _get_dependency_versions() -> dict[str, str | None]:
    """Return the installed version of each requirement that is not in an extra, by name."""
    versions = {}
    for requirement in sorted(requires(PACKAGE_NAME) or ()):
        if "extra ==" not in requirement:
            name = re.split(r"[^\w.-]", requirement)[0]
            try:
                versions[name] = version(name)
            except PackageNotFoundError:  # Its environment marker excludes this platform.
                versions[name] = None
    return versions
