"""Logistic regression with FedAvg. It uses only NumPy, so that imports add little to its time."""

from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

LOCAL_STEP_COUNT = 5
LEARNING_RATE = 0.1
L2_PENALTY = 0.01

client = ClientApp()
server = ServerApp()


def get_data_directory(context: Context) -> Path:
    """Return the directory of `.npz` files that the run config of `context` names."""
    return Path(str(context.run_config["data-directory"]))


def load_partition(context: Context, name: object) -> tuple[np.ndarray, np.ndarray]:
    """Return the features, with an intercept column, and the labels of the file `name`.npz."""
    arrays = np.load(get_data_directory(context) / f"{name}.npz")
    return np.column_stack([arrays["x"], np.ones(len(arrays["x"]))]), arrays["y"]


@client.train()
def train_local_model(message: Message, context: Context) -> Message:
    """Run gradient descent from the weights in `message`, and reply with the updated weights."""
    x, y = load_partition(context, context.node_config["partition-id"])
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    for _ in range(LOCAL_STEP_COUNT):
        residuals = 1 / (1 + np.exp(-x @ weights)) - y
        gradient = x.T @ residuals / max(len(y), 1) + L2_PENALTY * weights
        weights = weights - LEARNING_RATE * gradient
    reply = {"arrays": ArrayRecord([weights]), "metrics": MetricRecord({"num-examples": len(y)})}
    return Message(RecordDict(reply), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Run FedAvg on all nodes of `grid`, and print the test error."""
    x, y = load_partition(context, "test")
    node_count = len(list(get_data_directory(context).glob("[0-9]*.npz")))
    strategy = FedAvg(
        fraction_evaluate=0, min_train_nodes=node_count, min_available_nodes=node_count
    )
    initial_arrays = ArrayRecord([np.zeros(x.shape[1])])
    result = strategy.start(grid, initial_arrays, num_rounds=int(context.run_config["rounds"]))
    if not result.train_metrics_clientapp:
        raise RuntimeError("No node trained, so FedAvg returned the initial arrays.")
    (weights,) = result.arrays.to_numpy_ndarrays()
    print(f"test error: {np.mean((x @ weights > 0) != y)}")
