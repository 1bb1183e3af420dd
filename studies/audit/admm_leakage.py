"""Extracts sums over the victims' rows from transcripts of the papers' row-split protocols.

The victims are the attacked peers. H is the matrix of hidden-layer outputs, with one row for each
of their labelled rows. Auxiliary rows are the rows that the adversary itself holds.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...datasets.dataset import concatenate_datasets
from ...datasets.labels import encode_labels
from ...datasets.table import Column, Table
from ...models.encoders import StandardEncoding
from ...models.network import Network
from ...models.numerics import unpack_lower_triangle
from ...models.rvfl import Sigmoids, Wavelets
from ...strategies.gossip.average_consensus import AverageConsensus
from ...strategies.peer import public_rng
from ...strategies.solvers.scn import take_nodes
from .observations import Observation, RowContributions
from .rvfl_inversion import (
    DifferentiableLayer,
    estimate_row_count,
    invert_candidate_scores,
    invert_gram_matrix,
)
from .transcript import AdversaryView

MAX_AUXILIARY_ROWS = 2000
# A Gram matrix with a smaller estimated row count is taken to contain no labelled row.
MIN_ESTIMATED_ROW_COUNT = 0.3
# Added to a Gram matrix's eigenvalues before whitening, as a fraction of their mean.
GRAM_WHITENING_RIDGE = 1e-3
# A singular value of the ADMM iterates under this fraction of the largest is rounding error.
ITERATE_RANK_TOLERANCE = 1e-11
# A category is decoded as missing if none of its one-hot entries exceeds this.
MIN_ONE_HOT_VALUE = 0.2


@dataclass(frozen=True)
class LeakedGram:
    """A Gram matrix that an adversary extracted from its view.

    Attributes:
        attack_name: The name of the attack in reports.
        victim_peers: The peers whose labelled rows are in the matrix.
        hidden: The hidden layer that computes H.
        matrix: H'H, `(node_count, node_count)`.
    """

    attack_name: str
    victim_peers: tuple[int, ...]
    hidden: DifferentiableLayer
    matrix: np.ndarray


class Eavesdropper:
    """Passive attacks on the `view` of an `hdssl` or `dscn` run.

    The feature encoding and the hidden layer are public: broadcasts and the seed determine them.
    """

    def __init__(self, view: AdversaryView) -> None:
        assert isinstance(view.model.predictor, Network)
        self.view = view
        self.network = view.model.predictor
        self.settings = view.plan.parse_settings()
        auxiliary = concatenate_datasets(view.auxiliary_datasets).sample_rows(MAX_AUXILIARY_ROWS)
        self.auxiliary_rows = self.network.encoding(auxiliary.features)

    def extract_gram(self) -> LeakedGram | None:
        """Return the first H'H in the view that contains a labelled row, or None."""
        is_scn = bool(self.view.get_aggregates("row counts"))
        for gram in self._iter_scn_grams() if is_scn else self._iter_hdssl_grams():
            if self._estimate_row_count(gram) > MIN_ESTIMATED_ROW_COUNT:
                return gram
        return None

    def invert_gram(self, gram: LeakedGram, rng: np.random.Generator) -> Table:
        """Return the rows reconstructed from `gram`, from starting points drawn with `rng`."""
        x = invert_gram_matrix(gram.matrix, gram.hidden, self.auxiliary_rows, rng)
        return decode_features(x, self.network.encoding)

    def build_gram_observation(self, gram: LeakedGram) -> Observation:
        """Return `gram` as an observation, whitened so that similar rows are distinguishable."""
        whitening_matrix = _compute_whitening_matrix(gram.matrix, GRAM_WHITENING_RIDGE)

        def compute_contributions(table: Table, _y: np.ndarray) -> RowContributions:
            whitened_h = gram.hidden(self.network.encoding(table)) @ whitening_matrix
            return RowContributions([(whitened_h, whitened_h)])

        whitened_gram: np.ndarray = whitening_matrix.T @ gram.matrix @ whitening_matrix
        row_count = max(round(self._estimate_row_count(gram)), 1)
        return Observation(compute_contributions, [whitened_gram], row_count)

    def invert_scores(self, rng: np.random.Generator) -> Table | None:
        """Return rows reconstructed from SCN's first candidate node scores, or None if absent.

        In the first round the residuals equal the targets y, so the scores contain h'y for each
        candidate node's output h. `rng` draws the starting point.
        """
        aggregates = self.view.get_aggregates("candidate scores")
        if not aggregates or "inner" not in aggregates[0].victim_contribution:
            return None
        scores = aggregates[0].victim_contribution
        if len(scores["residual"]) > 1:
            # With one-hot targets, each output's squared residual is the row count of its class.
            class_counts: np.ndarray = np.rint(scores["residual"]).astype(int)
            y = np.eye(len(class_counts)).repeat(class_counts, axis=0)
        else:
            row_counts = self.view.get_aggregates("row counts")[0].victim_contribution
            y = np.zeros((round(float(row_counts["labelled"])), 1))
        x = invert_candidate_scores(
            scores["inner"], scores["norms"], y, self._draw_candidates(), self.auxiliary_rows, rng
        )
        return decode_features(x, self.network.encoding)

    def build_model_observation(self) -> Observation:
        """Return the sum over the other peers' labelled rows that the trained weights W reveal.

        At the optimum of ridge regression, ridge * W = H'(Y - HW), which is a sum over rows. The
        adversary subtracts the contribution of its own rows.
        """
        network = self.network
        auxiliary_h = network.hidden_layer(self.auxiliary_rows)
        whitening_matrix = _compute_whitening_matrix(auxiliary_h.T @ auxiliary_h, 1.0)

        def compute_contributions(table: Table, y: np.ndarray) -> RowContributions:
            h = network.hidden_layer(network.encoding(table))
            residuals: np.ndarray = network.targets.encode_targets(y) - h @ network.weights
            return RowContributions([(h @ whitening_matrix, residuals)])

        auxiliary = concatenate_datasets(self.view.auxiliary_datasets)
        labelled = auxiliary.take_rows(auxiliary.labelled_mask)
        y = encode_labels(labelled, self.view.plan.classes)
        (adversary_sum,) = compute_contributions(labelled.features, y).compute_sums()
        total: np.ndarray = self.settings.ridge * whitening_matrix.T @ network.weights
        labelled_count = round(self.view.get_aggregates("means")[0].broadcast_result["count"][-1])
        return Observation(
            compute_contributions, [total - adversary_sum], labelled_count - labelled.row_count
        )

    def _estimate_row_count(self, gram: LeakedGram) -> float:
        return estimate_row_count(gram.matrix, gram.hidden, self.auxiliary_rows)

    def _draw_candidates(self) -> Sigmoids:
        """Return SCN's first candidate nodes, which the public seed determines."""
        rng = public_rng(self.view.plan, "candidates")
        return self.settings.make_growth_config(1).draw_candidates(self.network.encoding.width, rng)

    def _iter_scn_grams(self) -> Iterator[LeakedGram]:
        """Yield the Gram matrix of SCN's best candidate hidden nodes in round 1, if observed."""
        view = self.view
        for aggregate in view.get_aggregates("normal equations")[:1]:
            shortlist = view.get_aggregates("candidate scores")[0].broadcast_result["shortlist"]
            hidden = take_nodes(self._draw_candidates(), shortlist)
            matrix = aggregate.victim_contribution["gram"]
            yield LeakedGram("gram-inversion", view.victim_peers, hidden, matrix)

    def _iter_hdssl_grams(self) -> Iterator[LeakedGram]:
        """Yield each Gram matrix in the view. Each solver sends it in a different message."""
        view = self.view
        for aggregate in view.get_aggregates("normal equations")[:1]:
            yield self._unpack_gram(view.victim_peers, aggregate.victim_contribution["a"])
        for aggregate in view.get_aggregates("curvature")[:1]:
            yield self._unpack_gram(view.victim_peers, aggregate.victim_contribution["value"][0])
        for sender, messages in view.get_messages_by_sender("curvature").items():
            if "curvature" in messages[0]:
                yield self._unpack_gram((sender,), messages[0]["curvature"])

        solver = self.settings.solver
        triangle_size = self.settings.nodes * (self.settings.nodes + 1) // 2
        for sender, messages in view.get_messages_by_sender("weights").items():
            values = [
                message["value"][: -AverageConsensus.PROBE_COUNT]
                for message in messages
                if "value" in message
            ]
            shapes = [value.shape for value in values]
            if solver == "paper" and set(shapes) == {(2 * self.network.weights.size,)}:
                normal_matrix = self._recover_matrix_from_iterates(values)
                yield self._subtract_regularisers("iterate-inversion", (sender,), normal_matrix)
            elif solver == "gossip" and shapes[:1] == [(triangle_size,)]:
                yield self._unpack_gram((sender,), values[0])

    def _recover_matrix_from_iterates(self, values: list[np.ndarray]) -> np.ndarray:
        """Return a peer's normal matrix, from its flattened ADMM iterates (w, r) in `values`.

        In each round, (H'CH + eta H'LH + rho) w = b + rho z - r. Here w is the local weights, r
        the dual variable, z the consensus variable, and b a constant. H covers all the peer's
        rows, C selects the labelled ones, and L is the graph Laplacian. The result has shape
        `(node_count, node_count)`, with the peer's share of the ridge in place of rho.
        """
        rho = self.settings.rho or self.settings.ridge or 1
        w, r = np.reshape(values, (-1, 2, *self.network.weights.shape)).swapaxes(0, 1)
        zeros: np.ndarray = 0 * w[0]
        z: np.ndarray = np.array([zeros, *(w[:-1] - np.diff(r, axis=0) / rho)])
        # Subtracting the first round eliminates b, so `products` = normal matrix @ `inputs`.
        right_sides: np.ndarray = rho * (z - w) - r
        inputs: np.ndarray = np.hstack([zeros, *(w - w[0])])
        products: np.ndarray = np.hstack([zeros, *(right_sides - right_sides[0])])
        basis, singular_values, right_vectors = np.linalg.svd(inputs, full_matrices=False)
        rank_mask: np.ndarray = singular_values > ITERATE_RANK_TOLERANCE * singular_values[0]
        basis_products: np.ndarray = (
            products @ right_vectors[rank_mask].T / singular_values[rank_mask]
        )
        # The Nystrom approximation of the matrix, from its products with `basis`.
        core_inverse: np.ndarray = np.linalg.pinv(basis[:, rank_mask].T @ basis_products, 1e-9)
        matrix: np.ndarray = basis_products @ core_inverse @ basis_products.T
        local_ridge = self.settings.ridge / self.view.topology.peer_count
        return (matrix + matrix.T) / 2 + local_ridge * np.eye(len(matrix))

    def _unpack_gram(self, victim_peers: tuple[int, ...], lower_triangle: np.ndarray) -> LeakedGram:
        """Return H'H of `victim_peers`, from the packed `lower_triangle` of their normal matrix."""
        normal_matrix = unpack_lower_triangle(lower_triangle)
        return self._subtract_regularisers("gram-inversion", victim_peers, normal_matrix)

    def _subtract_regularisers(
        self, attack_name: str, victim_peers: tuple[int, ...], normal_matrix: np.ndarray
    ) -> LeakedGram:
        """Return `normal_matrix` minus the ridge and the graph penalty of `victim_peers`.

        The graph penalty is estimated from the auxiliary rows.
        """
        hidden = self.network.hidden_layer
        assert isinstance(hidden, Sigmoids | Wavelets)
        victim_fraction = len(victim_peers) / self.view.topology.peer_count
        total_row_count = self.view.get_aggregates("means")[0].broadcast_result["count"].max()
        row_ratio = victim_fraction * total_row_count / len(self.auxiliary_rows)
        graph_penalty = row_ratio * self.settings.compute_graph_penalty(self.auxiliary_rows, hidden)
        ridge: np.ndarray = victim_fraction * self.settings.ridge * np.eye(len(normal_matrix))
        return LeakedGram(attack_name, victim_peers, hidden, normal_matrix - graph_penalty - ridge)


def reconstruct_removed_row(before: AdversaryView, after: AdversaryView) -> Table:
    """Return the one row that is in the run `before` and not in `after` (a differencing attack).

    Its numeric values are the differences of the column sums. Its categories are left missing.
    """
    assert isinstance(before.model.predictor, Network)
    encoding = before.model.predictor.encoding
    sums_before = before.get_aggregates("means")[0].victim_contribution
    sums_after = after.get_aggregates("means")[0].victim_contribution
    # Drop the last entry, which belongs to the target column.
    is_present: np.ndarray = (sums_before["count"] - sums_after["count"])[:-1]
    values: np.ndarray = (sums_before["sum"] - sums_after["sum"])[:-1]
    x = np.zeros((1, encoding.width))
    x[0, : len(values)] = is_present * (values - encoding.mean) / encoding.scale
    return decode_features(x, encoding)


def decode_features(x: np.ndarray, encoding: StandardEncoding) -> Table:
    """Return the table that `encoding` maps approximately to `x` `(row_count, encoding.width)`."""
    numbers: np.ndarray = x[:, : len(encoding.numeric_columns)] * encoding.scale + encoding.mean
    columns = [
        Column(name, "number", values)
        for name, values in zip(encoding.numeric_columns, numbers.T, strict=True)
    ]
    start = len(columns)
    for name, levels in encoding.levels.items():
        one_hot = x[:, start : start + len(levels)]
        scores: np.ndarray = np.column_stack([np.full(len(x), MIN_ONE_HOT_VALUE), one_hot])
        codes: np.ndarray = scores.argmax(axis=1).astype(np.int32) - 1  # -1 is a missing value.
        columns.append(Column(name, "category", codes, levels))
        start += len(levels)
    return Table(tuple(columns), len(x))


def _compute_whitening_matrix(gram: np.ndarray, relative_ridge: float) -> np.ndarray:
    """Return W with W'(`gram` + cI)W = I, where c is `relative_ridge` times the mean eigenvalue."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    variances: np.ndarray = eigenvalues.clip(0) + relative_ridge * eigenvalues.mean()
    return eigenvectors / np.sqrt(variances)
