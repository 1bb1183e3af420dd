"""The simulations of HDSSL and VDSSL in Xie, Liu, Dai and Rong (2020), section 4."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...communication.topology import Topology
from ...workflows.experiment import ExperimentSetup
from .experiment import ExperimentCase, Measurement, Metrics

# The row split varies the peer count at a fixed number of hidden nodes.
PEER_COUNTS = (4, 8, 12, 16, 20, 24)
QUICK_PEER_COUNTS = (4, 24)
HORIZONTAL_NODE_COUNT = 50
# The ridge (lambda) and graph Laplacian (eta) penalties of the paper's Table 2, by file stem.
HORIZONTAL_PENALTIES = {
    "sinc": {"lambda": 1e-2, "eta": 1e-4},
    "two_moons": {"lambda": 1e-3, "eta": 1e-5},
    "concrete": {"lambda": 1e-4, "eta": 1e-5},
    "wdbc": {"lambda": 1e-3, "eta": 1e-4},
}

# The column split varies the hidden nodes (basis functions) per peer at a fixed peer count.
NODE_COUNTS = (1, 11, 21, 31, 41, 51)
QUICK_NODE_COUNTS = (1, 51)
VERTICAL_PEER_COUNT = 8
VERTICAL_PENALTIES = {"lambda": 1e-2, "eta": 1e-4}


def run_horizontal_study(case: ExperimentCase) -> Iterator[Measurement]:
    """Yield the error and CPU time on `case` against the peer count (Figures 5 and 6)."""
    settings = {"nodes": HORIZONTAL_NODE_COUNT, **HORIZONTAL_PENALTIES[case.dataset_spec.file_stem]}
    peer_counts = QUICK_PEER_COUNTS if case.is_quick else PEER_COUNTS
    for peer_count in peer_counts:
        hdssl_setup = case.build_setup("hdssl", peer_count, settings)
        hdssl_metrics = case.measure_setup(hdssl_setup, include_gap=True)
        yield case.make_measurement("HDSSL", peer_count, hdssl_metrics)

        wavelet_setup = case.build_setup("d-lapwnn", peer_count, settings)
        wavelet_metrics = case.measure_setup(wavelet_setup, include_gap=True)
        yield case.make_measurement("D-LapWNN", peer_count, wavelet_metrics)

        local_metrics = _measure_local_models(case, hdssl_setup)
        yield case.make_measurement("Local Lap-RVFL", peer_count, local_metrics)

    centralised_metrics = case.measure_setup(case.build_setup("hdssl", 1, settings))
    yield case.make_measurement("Centralised Lap-RVFL", None, centralised_metrics)
    yield from case.horizontal_auto_measurements


def run_vertical_study(case: ExperimentCase) -> Iterator[Measurement]:
    """Yield the error and CPU time on `case` against hidden nodes per peer (Figures 7 and 8)."""
    node_counts = QUICK_NODE_COUNTS if case.is_quick else NODE_COUNTS
    for node_count in node_counts:
        settings = {"nodes": node_count, **VERTICAL_PENALTIES}
        vdssl_setup = case.build_setup("vdssl", VERTICAL_PEER_COUNT, settings, split="columns")
        vdssl_metrics = case.measure_setup(vdssl_setup, include_gap=True)
        yield case.make_measurement("VDSSL", node_count, vdssl_metrics)

        # HDSSL with one peer is Lap-RVFL. The local model has only the first peer's columns.
        single_peer_setup = case.build_setup("hdssl", 1, settings)
        _, local_metrics = case.train_and_evaluate(single_peer_setup, vdssl_setup.partitions[:1])
        yield case.make_measurement("Local Lap-RVFL", node_count, local_metrics)

        centralised_metrics = case.measure_setup(single_peer_setup)
        yield case.make_measurement("Centralised Lap-RVFL", node_count, centralised_metrics)

        # A centralised network with as many hidden nodes as all VDSSL peers have in total.
        wide_settings = settings | {"nodes": VERTICAL_PEER_COUNT * node_count}
        wide_metrics = case.measure_setup(case.build_setup("hdssl", 1, wide_settings))
        wide_method = f"Centralised, {VERTICAL_PEER_COUNT} times as wide"
        yield case.make_measurement(wide_method, node_count, wide_metrics)
    yield from case.iter_auto_measurements("columns")


def _measure_local_models(case: ExperimentCase, setup: ExperimentSetup) -> Metrics:
    """Train one model on each partition of `setup` that has labels, and return mean metrics."""
    single_peer_setup = replace(setup, topology=Topology(("alone",), ()))
    metrics_by_peer = []
    for partition in setup.partitions:
        if partition.labelled_mask.any():
            _, metrics = case.train_and_evaluate(single_peer_setup, [partition])
            metrics_by_peer.append(metrics)
    return {
        name: float(np.mean([metrics[name] for metrics in metrics_by_peer]))
        for name in metrics_by_peer[0]
    }
