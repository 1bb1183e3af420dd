"""The names of the learner's stages, shared by the budget, the exclusion list and the result."""

from enum import StrEnum


class Stage(StrEnum):
    """A step of the learner. The value of the selected model's stage appears in `result.json`."""

    # Stages that produce a candidate model. Each extends the model of the previous one.
    CONSTANT = "constant"
    ADDITIVE = "additive"
    PAIRS = "pairs"
    TRIPLES = "triples"
    MLP = "perceptron"
    OBLIVIOUS_TREES = "trees"

    # Stages that estimate the inputs of those models, or validate them.
    ENCODER = "encoder"
    TARGET = "target"
    ANCHORS = "anchors"
    SCREENING = "screening"
    HESSIAN = "hessian"
    GRADIENTS = "gradients"
    VALIDATION = "validation"

    # Stages that adjust the selected model and use no privacy budget.
    RANDOM_FOREST = "forest"
    GRADIENT_BOOSTING = "boosting"
    LOCAL_REFIT = "refit"


REQUIRED_STAGES = frozenset(
    {
        Stage.CONSTANT,
        Stage.ADDITIVE,
        Stage.ENCODER,
        Stage.TARGET,
        Stage.HESSIAN,
        Stage.GRADIENTS,
        Stage.VALIDATION,
    }
)
