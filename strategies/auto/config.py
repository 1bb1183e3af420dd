"""The learner's configuration, which groups the hyperparameters of its stages."""

from dataclasses import dataclass

from .budget import DEFAULT_BUDGET_CONFIG, BudgetConfig
from .error_estimation import DEFAULT_ERROR_ESTIMATION_CONFIG, ErrorEstimationConfig
from .glm.local_refit import DEFAULT_REFIT_CONFIG, RefitConfig
from .glm.newton_config import DEFAULT_NEWTON_CONFIG, NewtonConfig
from .glm.stages import DEFAULT_GLM_STAGES_CONFIG, GlmStagesConfig
from .mlp import DEFAULT_MLP_CONFIG, MlpConfig
from .preprocessing.encoder import DEFAULT_ENCODER_CONFIG, EncoderConfig
from .preprocessing.row_counts import DEFAULT_SAMPLING_CONFIG, SamplingConfig
from .preprocessing.target import DEFAULT_TARGET_CONFIG, TargetConfig
from .stage_planning import DEFAULT_STAGE_THRESHOLDS, StageThresholds
from .stage_selection import DEFAULT_SELECTION_CONFIG, SelectionConfig
from .trees.ensembles import DEFAULT_TREE_ENSEMBLES_CONFIG, TreeEnsemblesConfig
from .trees.oblivious_config import DEFAULT_OBLIVIOUS_TREE_CONFIG, ObliviousTreeConfig


@dataclass(frozen=True)
class LearnerConfig:
    """The hyperparameters of `AutoLearner`. All peers must use the same values."""

    sampling: SamplingConfig = DEFAULT_SAMPLING_CONFIG
    thresholds: StageThresholds = DEFAULT_STAGE_THRESHOLDS
    budget: BudgetConfig = DEFAULT_BUDGET_CONFIG
    encoder: EncoderConfig = DEFAULT_ENCODER_CONFIG
    target: TargetConfig = DEFAULT_TARGET_CONFIG
    newton: NewtonConfig = DEFAULT_NEWTON_CONFIG
    glm_stages: GlmStagesConfig = DEFAULT_GLM_STAGES_CONFIG
    mlp: MlpConfig = DEFAULT_MLP_CONFIG
    oblivious_trees: ObliviousTreeConfig = DEFAULT_OBLIVIOUS_TREE_CONFIG
    selection: SelectionConfig = DEFAULT_SELECTION_CONFIG
    tree_ensembles: TreeEnsemblesConfig = DEFAULT_TREE_ENSEMBLES_CONFIG
    error_estimation: ErrorEstimationConfig = DEFAULT_ERROR_ESTIMATION_CONFIG
    refit: RefitConfig = DEFAULT_REFIT_CONFIG

    # The fraction of the target's signal variance assumed to be unexplained by a base predictor.
    residual_signal_fraction: float = 0.03
    # The lower bound on the residual variance if the constant model is selected.
    min_fallback_dispersion: float = 0.3
    # A model is reported as noise-dominated below this ratio of label count to noise standard
    # deviation, or above this fraction of columns in which the encoder found no value.
    min_signal_to_noise_ratio: float = 25
    max_uninformative_column_fraction: float = 0.5


DEFAULT_LEARNER_CONFIG = LearnerConfig()
