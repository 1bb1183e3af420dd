"""The hyperparameters of the GLM's features, grouped by the module that builds them."""

from dataclasses import dataclass

from .additive import DEFAULT_ADDITIVE_CONFIG, AdditiveConfig
from .anchor_graph import DEFAULT_ANCHOR_CONFIG, AnchorConfig
from .interactions import DEFAULT_INTERACTION_CONFIG, InteractionConfig
from .pca import DEFAULT_PCA_CONFIG, PcaConfig
from .screening import DEFAULT_SCREENING_CONFIG, ScreeningConfig


@dataclass(frozen=True)
class FeaturesConfig:
    """The hyperparameters of each type of feature, and of feature selection (`screening`)."""

    screening: ScreeningConfig = DEFAULT_SCREENING_CONFIG
    additive: AdditiveConfig = DEFAULT_ADDITIVE_CONFIG
    pca: PcaConfig = DEFAULT_PCA_CONFIG
    anchors: AnchorConfig = DEFAULT_ANCHOR_CONFIG
    interactions: InteractionConfig = DEFAULT_INTERACTION_CONFIG


DEFAULT_FEATURES_CONFIG = FeaturesConfig()
