"""A reference stochastic configuration network that works on rows, not on sufficient statistics.

A node is a pair of input weights and a bias. Equation numbers are those of Li and Ai (2024).
"""

import numpy as np
from scipy.special import expit

WEIGHT_SCALES = [0.5, 1, 3, 5, 7, 9, 15, 25, 50, 100, 150, 200]
# The values of r in inequality 5, strictest first.
CONTRACTION_FACTORS = 1 - 0.1 ** np.arange(1, 11)
MAX_TEACHER_ITERATIONS = 20_000
TEACHER_TOLERANCE = 1e-12


def compute_hidden_outputs(x, nodes):
    """Return the outputs of the sigmoid `nodes` for the rows `x`, (row_count, node_count)."""
    outputs = [expit(x @ weights + bias) for weights, bias in nodes]
    return np.array(outputs).reshape(len(nodes), len(x)).T


def solve_ridge(h, y, ridge):
    """Return the w that minimises |`h` w - `y`|^2 + `ridge` |w|^2, by augmented least squares."""
    design = np.vstack([h, np.sqrt(ridge) * np.eye(h.shape[1])])
    targets = np.vstack([y, np.zeros((h.shape[1], y.shape[1]))])
    return np.linalg.lstsq(design, targets)[0]


def compute_xi(h, residuals, r, node_number, ridge=0.0):
    """Return xi of inequality 5 for each output. The candidate passes if none is negative.

    Args:
        h: The candidate's outputs, (row_count,).
        residuals: The current network's residuals, (row_count, output_count).
        r: The contraction factor.
        node_number: The number, from 1, that the candidate would have in the network.
        ridge: The L2 penalty, which is added to h'h.
    """
    mu = (1 - r) / (node_number + 1)
    gains = (residuals.T @ h) ** 2 / (h @ h + ridge)
    return gains - (1 - r - mu) * np.sum(residuals**2, axis=0)


def select_best_candidate(agents, candidates_by_scale, node_number, ridge):
    """Algorithm 1, lines 3 to 17: return the best node in `candidates_by_scale`.

    It must pass, as node `node_number`, at each of `agents`, which are (x, residuals) pairs that
    divide `ridge` equally.
    """
    agent_ridge = ridge / len(agents)
    for r in CONTRACTION_FACTORS:
        for candidates in candidates_by_scale:
            total_xi_by_index = {}
            for index, (weights, bias) in enumerate(candidates):
                xi = [
                    compute_xi(expit(x @ weights + bias), residuals, r, node_number, agent_ridge)
                    for x, residuals in agents
                ]
                if np.min(xi) >= 0:
                    total_xi_by_index[index] = np.sum(xi)
            if total_xi_by_index:
                return candidates[max(total_xi_by_index, key=total_xi_by_index.get)]
    raise AssertionError(f"no candidate satisfies inequality 5 for node {node_number}")


def fit_reference_scn(agents, node_count, candidate_count, ridge, rng, fit_weights=None):
    """Run Algorithm 1, and return the list of nodes and the output weights.

    Args:
        agents: (x, y) pairs. A node must satisfy inequality 5 on each.
        node_count: The number of nodes to add.
        candidate_count: The number of candidates at each scale, for each node.
        ridge: The L2 penalty.
        rng: The generator of the candidates.
        fit_weights: Maps a list of nodes to output weights. By default, ridge regression.
    """
    pooled_x = np.vstack([x for x, _ in agents])
    pooled_y = np.vstack([y for _, y in agents])
    nodes = []
    weights = np.zeros((0, pooled_y.shape[1]))
    for node_number in range(1, node_count + 1):
        candidates_by_scale = []
        for scale in WEIGHT_SCALES:
            input_weights = rng.uniform(-scale, scale, (pooled_x.shape[1], candidate_count))
            biases = rng.uniform(-scale, scale, candidate_count)
            candidates_by_scale.append(list(zip(input_weights.T, biases, strict=True)))
        residuals = [(x, y - compute_hidden_outputs(x, nodes) @ weights) for x, y in agents]
        nodes.append(select_best_candidate(residuals, candidates_by_scale, node_number, ridge))
        if fit_weights:
            weights = fit_weights(nodes)
        else:
            weights = solve_ridge(compute_hidden_outputs(pooled_x, nodes), pooled_y, ridge)
    return nodes, weights


def get_node_parameters(hidden):
    """Return the (input weights, bias) pair of each node in the layer `hidden`."""
    return list(zip(hidden.weights.T, hidden.biases, strict=True))


def solve_mean_teacher(h, y, h_student, h_teacher, ridge):
    """Equations 9 and 18, centralised: refit the student until the teacher's weights converge.

    `h` and `y` are the labelled rows' hidden outputs and targets. `h_student` and `h_teacher` are
    the hidden outputs for the two views of the unlabelled rows, and `ridge` is the L2 penalty.
    Returns the student's weights, (node_count, output_count).
    """
    teacher = np.zeros((h.shape[1], y.shape[1]))
    pseudoinverse = np.linalg.pinv(np.vstack([h, h_student, np.sqrt(ridge) * np.eye(h.shape[1])]))
    for _ in range(MAX_TEACHER_ITERATIONS):
        student = pseudoinverse @ np.vstack([y, h_teacher @ teacher, np.zeros_like(teacher)])
        if np.abs(student - teacher).max() < TEACHER_TOLERANCE:
            return student
        teacher = (teacher + student) / 2
    raise AssertionError(f"the teacher did not converge in {MAX_TEACHER_ITERATIONS} iterations")
