"""Training at a real peer of a column split, with the label owner's test set.

It also enforces `max_ids`, the limit on the IDs that another peer may submit to ID matching.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..core.options import SiteOptions
from ..datasets.dataset import Dataset, concatenate_datasets
from ..datasets.labels import encode_labels
from ..datasets.table import ColumnType
from ..evaluation.comparison import compute_party_contributions
from ..models.model import Model
from ..models.vertical import LabelOwnerShard, ScoresByParty
from ..peers.consent import make_id_limit_check, resolve_max_ids
from ..peers.job import train_peer
from ..peers.site import Site
from ..privacy.dp.ledger import Ledger
from ..reporting.result import SummarySection
from ..strategies.peer import Peer, Result
from .holdout import select_label_owner_test_mask
from .site_data import log_id_limit, read_site_dataset
from .site_evaluation import build_site_test_sections


@dataclass
class VerticalTrainingSession:
    """The state of one training run at one peer of a column split.

    The label owner is the peer that has the labels. Guests are the peers that have only features.

    Attributes:
        site: The peer.
        training_dataset: Its rows. The label owner's test rows are included, with their labels
            masked, so that the guests score them during the run.
        test_mask: The test rows of `training_dataset`, shape `(row_count,)`.
        test_dataset: Those rows, with their labels.
        max_ids: The maximum number of IDs that another peer may submit to ID matching.
        feature_party_scores: The guests' scores for the rows of `training_dataset`, by peer
            index. `run_training` sets them if there are test rows.
    """

    site: Site
    training_dataset: Dataset
    test_mask: np.ndarray
    test_dataset: Dataset
    max_ids: int
    feature_party_scores: ScoresByParty = field(default_factory=dict)

    @staticmethod
    def from_options(site: Site, dataset: Dataset, options: SiteOptions) -> VerticalTrainingSession:
        """Return the session of `site` for `dataset`, with `options.test` and `options.max_ids`."""
        test_mask = np.zeros(dataset.row_count, bool)
        if options.test:
            dataset, test_mask = _select_test_rows(site, dataset, options)
        max_ids = resolve_max_ids(options.max_ids, dataset.row_count)
        log_id_limit(site, max_ids)
        return VerticalTrainingSession(
            site, dataset.mask_labels(test_mask), test_mask, dataset.take_rows(test_mask), max_ids
        )

    async def run_training(self, peer: Peer, ledger: Ledger) -> Result:
        """Train as `peer`, enforcing `max_ids`, and count the queried IDs in the privacy `ledger`.

        If there are test rows, this also sets `feature_party_scores`.
        """
        peer = replace(peer, check_owner_id_count=make_id_limit_check(self.max_ids, ledger))
        if self.test_mask.any():
            from ..strategies.columns.auto.protocol import train_and_query_scores

            result, self.feature_party_scores = await train_and_query_scores(peer)
            result = replace(
                result,
                exchange_count=peer.links.exchange_count,
                bytes_sent_by_step=dict(peer.links.bytes_sent_by_step),
            )
        else:
            result = await train_peer(peer)
        match_count = result.details.get("matched_with_owner")
        if match_count is not None:
            self.site.log_message(f"The label owner has {match_count:,} of this peer's IDs.")
        return replace(result, details=result.details | {"max_ids": self.max_ids})

    def build_test_sections(self, model: Model) -> list[SummarySection]:
        """Return the test metrics of the trained `model`, and each other peer's contribution.

        The list is empty unless `model` is the label owner's shard of an `auto` model.
        """
        shard = model.predictor
        if not isinstance(shard, LabelOwnerShard):
            return []
        if not self.test_dataset.row_count:
            note = "To measure what each guest adds, train with --test 0.25."
            return [SummarySection(notes=[note])]
        owner_table = self.test_dataset.features
        y = encode_labels(self.test_dataset, model.schema.classes)
        scores_by_party = {
            peer_index: scores[self.test_mask]
            for peer_index, scores in self.feature_party_scores.items()
        }
        contributions = compute_party_contributions(
            shard, self.site.name, owner_table, scores_by_party, y
        )

        # With the guests' scores as additional columns, the shard is evaluated like any model.
        score_column_types: dict[str, ColumnType] = {
            name: "number"
            for party in shard.feature_parties.values()
            for name in party.score_columns
        }
        schema = replace(model.schema, columns=model.schema.columns | score_column_types)
        joint_model = Model(schema, shard)
        test_dataset = replace(
            self.test_dataset, features=shard.append_party_scores(owner_table, scores_by_party)
        )
        training_dataset = self.training_dataset.take_rows(~self.test_mask)
        test_sections = build_site_test_sections(
            self.site.federation.plan, joint_model, joint_model, training_dataset, test_dataset
        )
        return [SummarySection({"contributions": contributions}), *test_sections]


def _select_test_rows(
    site: Site, dataset: Dataset, options: SiteOptions
) -> tuple[Dataset, np.ndarray]:
    """Return `dataset` with any test file's labelled rows appended, and the mask of test rows."""
    if site.federation.plan.strategy != "auto" or not dataset.labelled_mask.any():
        raise InputError("On a column split, `test` is for the label owner, under auto.")
    if isinstance(options.test, Path):
        file_dataset = read_site_dataset(site, options.test, options=options)
        test_dataset = file_dataset.take_rows(file_dataset.labelled_mask)
        test_mask = np.repeat([False, True], [dataset.row_count, test_dataset.row_count])
        dataset = replace(
            concatenate_datasets([dataset, test_dataset]),
            source=f"{dataset.source}, {options.test}",
        )
    else:
        test_mask = select_label_owner_test_mask(dataset, options.test)
    if not 0 < test_mask.sum() < dataset.labelled_mask.sum():
        raise InputError(f"{dataset.source} has too few labels to set aside. Leave out `test`.")
    return dataset, test_mask
