"""A reference for equation 18 of Xie, Liu, Dai and Rong (2020), independent of the strategies."""

import numpy as np
from federations import make_jobs

from peerfit.datasets.builtin import make_dataset_from_arrays
from peerfit.peers.local_runtime import run_jobs_locally

NODE_COUNT = 12
RIDGE_PENALTY = 1e-3
GRAPH_PENALTY = 1e-2
LABELLED_FRACTION = 0.4
MIN_LABELLED_COUNT = 3


class ManifoldProblem:
    """A seeded semi-supervised problem on a row split, with its centralised solution.

    Args:
        partition_sizes: The row count of each peer.
        class_count: The number of classes, or 0 for a regression.
        unlabelled_peers: The indices of the peers that have no labels.
        seed: The seed of the rows and of the choice of labelled rows.

    Attributes:
        x: All standardised rows, (row_count, 3).
        y: The encoded targets of the labelled rows, (labelled_count, output_count).
    """

    def __init__(self, partition_sizes=(30,) * 5, class_count=0, unlabelled_peers=(), seed=0):
        rng = np.random.default_rng(seed)
        peer_count = len(partition_sizes)
        peer_indices = np.repeat(np.arange(peer_count), partition_sizes)
        row_count = len(peer_indices)
        peer_offsets = peer_indices[:, None] / peer_count
        raw_x = rng.normal(size=(row_count, 3)) * [1, 10, 0.1] + peer_offsets
        self.x = (raw_x - raw_x.mean(axis=0)) / raw_x.std(axis=0)
        y = np.sin(self.x[:, 0]) + self.x[:, 1] * self.x[:, 2] + rng.normal(0, 0.2, row_count)

        can_have_label = ~np.isin(peer_indices, unlabelled_peers)
        self.labelled_mask = (rng.random(row_count) < LABELLED_FRACTION) & can_have_label
        self.labelled_mask[np.flatnonzero(can_have_label)[:MIN_LABELLED_COUNT]] = True
        self.classes = tuple("abcd"[:class_count])
        if class_count:
            y = np.digitize(y, np.quantile(y, np.arange(1, class_count) / class_count))
            self.y = np.eye(class_count)[y][self.labelled_mask]
        else:
            y_labelled = y[self.labelled_mask]
            self.y = ((y_labelled - y_labelled.mean()) / y_labelled.std())[:, None]

        y_partial = np.where(self.labelled_mask, y, np.nan)
        self.peer_row_masks = [peer_indices == index for index in range(peer_count)]
        self.partitions = [
            make_dataset_from_arrays("synthetic", raw_x[mask], y_partial[mask], self.classes)
            for mask in self.peer_row_masks
        ]

    def make_jobs(
        self,
        topology="random",
        strategy="hdssl",
        seed=0,
        encryption="off",
        ridge=RIDGE_PENALTY,
        **settings,
    ):
        """Return a job for each peer. `ridge` is the setting `lambda`; `settings` are the rest."""
        return make_jobs(
            self.partitions,
            topology,
            classes=self.classes,
            settings={"nodes": NODE_COUNT, "eta": GRAPH_PENALTY, "lambda": ridge, **settings},
            strategy=strategy,
            seed=seed,
            encryption=encryption,
        )

    def run_federation(self, *arguments, **settings):
        """Run the jobs of `make_jobs(*arguments, **settings)`, and return each peer's result."""
        return run_jobs_locally(self.make_jobs(*arguments, **settings))

    def compute_hidden_outputs(self, result):
        """Return H, (row_count, node_count), for the wavelet or sigmoid layer of `result`."""
        layer = result.model.predictor.hidden_layer
        if hasattr(layer, "shifts"):
            t = self.x @ layer.weights - layer.shifts
            return -t * np.exp(-t * t / 2)
        return 1 / (1 + np.exp(-(self.x @ layer.weights + layer.biases)))

    def build_graph_penalty_matrix(self, h):
        """Return R, where |Rw|^2 is the graph penalty for the hidden outputs `h`.

        R has one row for each pair of data rows at the same peer.
        """
        blocks = []
        for mask in self.peer_row_masks:
            x = self.x[mask]
            similarity = np.exp(-np.sum((x[:, None] - x) ** 2, axis=2) / (2 * x.shape[1]))
            normalised_h = h[mask] / np.sqrt(similarity.sum(axis=1, keepdims=True))
            i, j = np.triu_indices(len(x), 1)
            pair_scales = np.sqrt(GRAPH_PENALTY * similarity[i, j, None])
            blocks.append(pair_scales * (normalised_h[i] - normalised_h[j]))
        return np.vstack(blocks)

    def build_least_squares_system(self, h, ridge=RIDGE_PENALTY):
        """Return A and b, where |Aw - b|^2 / 2 is the objective for hidden outputs `h`."""
        ridge_rows = np.sqrt(ridge) * np.eye(h.shape[1])
        design = np.vstack([h[self.labelled_mask], self.build_graph_penalty_matrix(h), ridge_rows])
        return design, np.pad(self.y, ((0, len(design) - len(self.y)), (0, 0)))

    def compute_max_relative_gap(self, results, expected_weights=None, ridge=RIDGE_PENALTY):
        """Return the largest relative L2 error in the scores of any peer in `results`.

        `expected_weights` default to the centralised least-squares solution with `ridge`.
        """
        h = self.compute_hidden_outputs(results[0])
        if expected_weights is None:
            expected_weights = np.linalg.lstsq(*self.build_least_squares_system(h, ridge))[0]
        errors = [
            np.linalg.norm(h @ (result.model.predictor.weights - expected_weights))
            for result in results
        ]
        return max(errors) / np.linalg.norm(h @ expected_weights)
