"""Generation of clustered CSV datasets, and scoring of prediction CSV files."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

LATENT_DIMENSION = 10
CLUSTERS_PER_CLASS = 3
CLUSTER_CENTRE_STD = 1.2
FEATURE_NOISE_STD = 2
# Files are written in batches, because a child process inherits its parent's peak memory figure.
CELLS_PER_BATCH = 500_000


def write_clustered_csv(
    row_count, column_count=50, class_count=4, labelled_fraction=0.01, category_count=0
) -> Path:
    """Write a classification dataset to the working directory, or reuse it, and return its path.

    Each class is a mixture of Gaussian clusters in a latent space.

    Args:
        row_count: The number of rows, which also seeds them.
        column_count: The number of features, each a noisy projection of the latent space.
        class_count: The number of classes in the column `target`.
        labelled_fraction: The probability that a row has a label.
        category_count: If not 0, adds an uninformative column with this many categories.
    """
    path = Path(
        f"{row_count}-{column_count}-{class_count}-{labelled_fraction}-{category_count}.csv"
    )
    if path.exists():
        return path
    distribution_rng = np.random.default_rng(0)
    cluster_count = CLUSTERS_PER_CLASS * class_count
    centres = distribution_rng.normal(0, CLUSTER_CENTRE_STD, (cluster_count, LATENT_DIMENSION))
    projection = distribution_rng.normal(size=(LATENT_DIMENSION, column_count))
    rng = np.random.default_rng(row_count)
    max_batch_size = CELLS_PER_BATCH // column_count
    with path.open("wb") as file:
        for start in range(0, row_count, max_batch_size):
            batch_size = min(max_batch_size, row_count - start)
            clusters = rng.integers(cluster_count, size=batch_size)
            x = (centres[clusters] + rng.normal(size=(batch_size, LATENT_DIMENSION))) @ projection
            x = (x + rng.normal(0, FEATURE_NOISE_STD, x.shape)).round(4)
            columns = {f"x{index}": values for index, values in enumerate(x.T)}
            if category_count:
                categories = rng.integers(category_count, size=batch_size)
                columns["shop"] = [f"shop {category}" for category in categories]
            unlabelled_mask = rng.random(batch_size) > labelled_fraction
            columns["target"] = pa.array(clusters % class_count, mask=unlabelled_mask)
            csv.write_csv(pa.table(columns), file, csv.WriteOptions(include_header=start == 0))
    return path


def score_prediction_file(predictions_path, test_path) -> float:
    """Return the Brier skill score (%) of `predictions_path` on the labels of `test_path`."""
    # Imported on first use, so that it does not add to the peak memory of child processes.
    from peerfit.evaluation.metrics import compute_skill_score

    classes, y = np.unique(csv.read_csv(test_path)["target"].to_numpy(), return_inverse=True)
    predictions = csv.read_csv(predictions_path)
    probabilities = np.column_stack([predictions[f"probability_{name}"] for name in classes])
    return 100 * compute_skill_score(y, probabilities)
