"""Deciding whether the privacy guarantee covers a simulation's model.

A simulation can read the task, the classes and the target's quantiles from the data with no noise.
The guarantee holds only if none of these was needed and the noise is secret.
"""

import numpy as np

from ..core.errors import InputError
from ..core.options import ExperimentOptions
from ..datasets.dataset import Dataset
from ..datasets.labels import MAX_INTEGER_CLASS_COUNT, encode_labels
from ..datasets.partitioning import assign_privacy_unit_ids
from ..strategies.plan import Plan

INFERRED_LABELS_NOTE = (
    "The task and any classes were read from the labels, with no noise. The federation file and "
    "the model make them public. To declare them instead, add `classes` or `task=regression`."
)


def are_labels_declared(experiment: ExperimentOptions) -> bool:
    """Return whether `experiment` gives the task and the classes, so that neither is inferred."""
    return bool(experiment.classes) or experiment.task == "regression"


def find_unprotected_reason(experiment: ExperimentOptions, plan: Plan) -> str | None:
    """Return why the privacy guarantee does not cover a simulation, and the remedy.

    The simulation is that of `experiment` with `plan`. The result is None if the guarantee holds,
    or if `plan` is not differentially private.
    """
    if not plan.is_private:
        return None
    reasons = []
    remedies = []
    if not plan.is_protected_in_simulation:
        reasons.append("`seed` fixes the noise")
        remedies.append("leave out `seed`")
    # With no data files, the bundled dataset is used, whose classes are public.
    if experiment.data and not are_labels_declared(experiment):
        if plan.classes:
            reasons.append("its classes were read from the labels")
            remedies.append("list the classes with `classes`")
        else:
            reasons.append("its task was read from the labels")
            remedies.append("add `task=regression`")
    if experiment.skew and not plan.classes:
        reasons.append("`skew` assigns rows to peers by the target's exact quantiles")
        remedies.append("leave out `skew`")
    if not reasons:
        return None
    return (
        f"This model is not protected, as {' and '.join(reasons)}. "
        f"For one that is, {' and '.join(remedies)}."
    )


def check_inferred_labels(dataset: Dataset, plan: Plan) -> None:
    """Raise InputError if one person in `dataset` could determine the task or a class of `plan`."""
    y = encode_labels(dataset, plan.classes)
    labelled_mask = ~np.isnan(y)
    privacy_unit_ids = assign_privacy_unit_ids(dataset)
    label_person_pairs = np.unique(
        np.column_stack([y[labelled_mask], privacy_unit_ids[labelled_mask]]), axis=0
    )
    labels, first_pair_indices, person_counts = np.unique(
        label_person_pairs[:, 0], return_index=True, return_counts=True
    )
    has_one_person = person_counts == 1
    if plan.classes:
        if has_one_person.any():
            class_name = plan.classes[int(labels[has_one_person][0])]
            raise InputError(
                f"Only one person has the class {class_name!r}, and the federation file would "
                "reveal it. Correct that label, or list the classes with `classes` if they are "
                "public."
            )
        return

    # Removing a person removes the labels that only that person has.
    sole_person_ids = label_person_pairs[first_pair_indices[has_one_person], 1].astype(int)
    max_removed_label_count = np.bincount(sole_person_ids).max(initial=0)
    if len(labels) - max_removed_label_count <= MAX_INTEGER_CLASS_COUNT:
        raise InputError(
            f"The target {plan.target!r} has so few distinct values that one person could decide "
            "the task. Add `task=regression`, or list the classes with `classes`."
        )
