"""DMT-SCN (Li and Ai, 2024): DSCN with a mean teacher on two noisy views of the unlabelled rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import override

import numpy as np
from pydantic import Field

from ...core.threads import limit_blas_threads
from ...datasets.dataset import Dataset
from ...models.model import Model
from ...models.network import Network
from ..peer import Peer, Result, Strategy, public_rng
from ..plan import Plan
from ..solvers.scn import ScnBuilder
from ..solvers.scn_objectives import (
    MeanTeacherObjective,
    NoiseAxis,
    add_gaussian_noise,
    add_impulse_noise,
)
from .dscn import DscnSettings, grow_centralised_scn, grow_federated_scn, standardise_for_model
from .standardising import StandardisedRows, standardise


class DmtScnSettings(DscnSettings):
    """The settings of `dmt-scn`, in addition to those of `dscn`.

    Attributes:
        consistency: The coefficient of the mean-teacher term.
        gaussian: The standard deviation of the student's input noise, relative to the data's.
        impulse: The fraction of the teacher's input entries that are replaced by a mean.
        noise: Whether the noise follows the statistics of each column or of each row.
        damped: Whether solver=exact scales down a mean-teacher term that would be unstable.
        alpha: The decay of the teacher's exponential moving average, for solver=paper.
    """

    consistency: float = Field(1.0, ge=0, le=1000)
    gaussian: float = Field(0.1, ge=0, le=1000)
    impulse: float = Field(0.01, ge=0, le=1)
    noise: NoiseAxis = "columns"
    damped: bool = True
    alpha: float = Field(0.9, ge=0, lt=1)

    @override
    def make_growth_config(self, labelled_count: int) -> ScnBuilder:
        return replace(
            super().make_growth_config(labelled_count),
            consistency_weight=self.consistency,
            is_damped=self.damped and self.solver == "exact",
        )


async def train(peer: Peer, settings: DmtScnSettings) -> Result:
    """Run DMT-SCN at `peer` with `settings`, and return its result."""
    setup = await standardise(peer)
    objective = _build_local_objective(setup.rows, settings, peer.plan, peer.links.peer_index)
    return await grow_federated_scn(peer, settings, setup, objective, settings.alpha)


@limit_blas_threads()
def fit_centralised(model: Model, partitions: Sequence[Dataset], plan: Plan) -> Network:
    """Return the centralised mean-teacher SCN of `partitions`, as a reference for `model`.

    It uses the encoding of `model`, and the same noisy views as the peers drew under `plan`.
    """
    settings = plan.parse_settings()
    objectives = [
        _build_local_objective(standardise_for_model(model, partition), settings, plan, peer_index)
        for peer_index, partition in enumerate(partitions)
    ]
    pooled_objective = MeanTeacherObjective(
        x=np.vstack([objective.x for objective in objectives]),
        y=np.vstack([objective.y for objective in objectives]),
        x_student=np.vstack([objective.x_student for objective in objectives]),
        x_teacher=np.vstack([objective.x_teacher for objective in objectives]),
    )
    return grow_centralised_scn(model, pooled_objective, plan)


def _build_local_objective(
    rows: StandardisedRows, settings: DmtScnSettings, plan: Plan, peer_index: int
) -> MeanTeacherObjective:
    """Return the objective of one peer's `rows`, with two noisy views of the unlabelled ones."""
    # This noise is data augmentation and gives no privacy, so it may use the public seed.
    rng = public_rng(plan, f"views {peer_index}")
    x_unlabelled = rows.x[~rows.labelled]
    return MeanTeacherObjective(
        x=rows.x[rows.labelled],
        y=rows.y[rows.labelled],
        x_student=add_gaussian_noise(x_unlabelled, settings.gaussian, settings.noise, rng),
        x_teacher=add_impulse_noise(x_unlabelled, settings.impulse, settings.noise, rng),
    )


STRATEGY = Strategy(DmtScnSettings, train, fit_centralised)
