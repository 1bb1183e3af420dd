"""Algorithm 2 of Li and Ai (2024): decentralised ADMM for a student, with a moving-average teacher.

Erratum: equations 20 and 21 diverge as printed. This is the usual decentralised form, with the
penalty rho sum(theta_i + theta_j) and the dual step rho sum(theta_i - theta_j) over neighbours j.
"""

from dataclasses import replace

import numpy as np

from ...communication.links import Links
from ...core.errors import Outcome, RunFailed
from ...models.rvfl import Sigmoids
from ..solvers.scn import ScnBuilder
from ..solvers.scn_objectives import SupervisedObjective

# The iteration has diverged once a weight exceeds the bound on a minimiser's by this factor.
DIVERGENCE_FACTOR = 100


class MeanTeacherAdmm:
    """One peer's ADMM iterates, kept to warm-start the solve after each new hidden node.

    Args:
        links: This peer's connections to its neighbours.
        objective: The least-squares terms of this peer's rows.
        builder: Supplies the ridge and the consistency weight.
        rho: The ADMM penalty.
        alpha: The decay of the teacher's exponential moving average.
    """

    def __init__(
        self,
        links: Links,
        objective: SupervisedObjective,
        builder: ScnBuilder,
        rho: float,
        alpha: float,
    ) -> None:
        self._links = links
        self._objective = objective
        self._builder = builder
        self._rho = rho
        self._alpha = alpha
        # The student, teacher, dual and sum of neighbours' students: (4, node_count, output_count).
        self._iterates = np.zeros((4, 0, objective.y.shape[1]))

    async def solve_student_weights(self, hidden: Sigmoids, round_count: int) -> np.ndarray:
        """Run `round_count` rounds, and return the student's weights, (node_count, output_count).

        The hidden layer `hidden` must have one more node than in the previous call.
        """
        builder = self._builder
        rho = self._rho
        alpha = self._alpha
        degree = len(self._links.neighbours)
        equations = self._objective.compute_normal_equations(hidden)
        teacher_matrix = builder.consistency_weight * self._objective.compute_teacher_matrix(hidden)
        local_ridge = builder.ridge / self._links.topology.peer_count + 2 * rho * degree
        system_matrix, _ = replace(builder, ridge=local_ridge).build_system_matrix(equations)
        inverse = np.linalg.inv(system_matrix + teacher_matrix)
        # A minimiser's weights are below this bound, or zero weights would have a lower objective.
        weight_bound = np.sqrt(builder.labelled_count / builder.ridge)

        # The new node's iterates start at zero.
        student, teacher, dual, neighbour_sum = np.pad(self._iterates, {1: (0, 1)})
        for _ in range(round_count):
            coupling = teacher_matrix @ teacher + rho * (degree * student + neighbour_sum) - dual
            student = inverse @ (equations["moment"] + coupling)  # Equation 20.
            if not np.abs(student).max() < DIVERGENCE_FACTOR * weight_bound:
                raise RunFailed(
                    "The student and its teacher diverged. Raise rho, alpha or ridge, "
                    "or leave out solver=paper.",
                    Outcome.DIVERGED,
                )
            neighbour_sum = await self._sum_neighbour_weights(student)
            dual = dual + rho * (degree * student - neighbour_sum)  # Equation 21.
            teacher = alpha * teacher + (1 - alpha) * student  # Equation 22.
        self._iterates = np.array([student, teacher, dual, neighbour_sum])
        return student

    async def _sum_neighbour_weights(self, student: np.ndarray) -> np.ndarray:
        """Send the weights `student` to the neighbours, and return the sum of their weights."""
        message = {"weights": student}
        replies = await self._links.exchange_messages(
            "student weights", dict.fromkeys(self._links.neighbours, message), message
        )
        return sum((reply["weights"] for reply in replies.values()), np.zeros_like(student))
