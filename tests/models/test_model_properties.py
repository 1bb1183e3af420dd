"""Tests of the properties that callers use instead of testing a model's class."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from peerfit.core.errors import InputError
from peerfit.models.families import Gaussian, Multinomial, Tweedie
from peerfit.models.model import Model
from peerfit.models.vertical import ModelShard, ShardRole

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "formats"


def load_predictor(fixture_name):
    return Model.load(FIXTURE_DIRECTORY / f"{fixture_name}.safetensors").predictor


@pytest.mark.parametrize(
    ("fixture_name", "needs_dealer", "has_quantised_scores"),
    [
        ("version-1/auto-columns", True, False),
        ("version-1/vdssl", False, False),
        ("version-2/auto-columns", False, True),
    ],
)
def test_properties_of_saved_shards(fixture_name, needs_dealer, has_quantised_scores):
    label_owner, *feature_parties = load_predictor(fixture_name).shards
    assert label_owner.role is ShardRole.LABEL_OWNER
    assert label_owner.needs_dealer == needs_dealer
    assert not label_owner.has_quantised_scores
    assert feature_parties
    for shard in feature_parties:
        assert shard.role is ShardRole.FEATURE_PARTY
        assert shard.needs_dealer == needs_dealer
        assert shard.has_quantised_scores == has_quantised_scores


def test_scores_are_not_quantised_without_a_codebook():
    shard = load_predictor("version-2/auto-columns").shards[1]
    exact_scorer = replace(shard.feature_map, codebook=None)
    assert not replace(shard, feature_map=exact_scorer).has_quantised_scores


def test_run_id_distinguishes_dealer_from_feature_party_without_features():
    assert ModelShard(2, b"", None, None, False).role is ShardRole.DEALER
    assert ModelShard(2, b"run", None, None, False).role is ShardRole.FEATURE_PARTY


def test_require_standalone_rejects_only_incomplete_shards():
    combined_model = load_predictor("version-2/auto-columns")
    label_owner, feature_party, *_ = combined_model.shards
    combined_model.require_standalone()
    label_owner.require_standalone()
    with pytest.raises(InputError, match="needs the other peers' columns"):
        feature_party.require_standalone()


@pytest.mark.parametrize(
    ("family", "is_classification", "has_identity_link"),
    [
        (Multinomial(np.array([0.5, 0.5])), True, False),
        (Gaussian(0, 1), False, True),
        (Tweedie(1, 1, 10), False, False),
    ],
)
def test_family_properties(family, is_classification, has_identity_link):
    assert family.is_classification == is_classification
    assert family.has_identity_link == has_identity_link
