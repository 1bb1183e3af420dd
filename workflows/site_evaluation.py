"""Evaluating a real peer's models on its local rows. Nothing is sent."""

from ..datasets.dataset import Dataset
from ..models.model import Model
from ..reporting.result import SummarySection, build_evaluation_section
from ..strategies.plan import Plan


def build_site_test_sections(
    plan: Plan,
    shared_model: Model,
    site_model: Model,
    training_dataset: Dataset,
    test_dataset: Dataset,
) -> list[SummarySection]:
    """Return the comparison with a local baseline, and the evaluation of `site_model`.

    Args:
        plan: The strategy and settings of the local baseline.
        shared_model: The federation's model.
        site_model: The peer's personalised model. On a column split, it is `shared_model`.
        training_dataset: The rows that the baseline is trained on.
        test_dataset: The labelled rows that all models are scored on.
    """
    # scikit-learn takes about a second to import, and only a site with test rows needs it.
    from .baseline_training import SitePredictions, compare_with_baselines

    site = SitePredictions.from_site_model(plan, site_model, training_dataset, test_dataset)
    metrics, _ = compare_with_baselines(shared_model, [site], test_dataset)
    return [
        SummarySection({"test": metrics}),
        build_evaluation_section(site_model, test_dataset, is_test_set=True),
    ]
