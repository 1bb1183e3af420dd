"""A standard ServerApp, whose run config selects GossipADMM, GossipAvg or FedAvg."""

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from logistic.task import fit_centralised, get_arrays, load_data, make_initial_model, make_model
from peerfit.strategies.flower import GossipADMM, GossipAvg

STRATEGIES = {"GossipADMM": GossipADMM, "GossipAvg": GossipAvg, "FedAvg": FedAvg}

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Train on `grid` with the run config in `context`, and compare with centralised training."""
    run_config = context.run_config
    node_count = int(run_config["nodes"])
    strategy_class = STRATEGIES[str(run_config["strategy"])]
    strategy = strategy_class(min_train_nodes=node_count, min_available_nodes=node_count)
    initial_arrays = ArrayRecord(get_arrays(make_initial_model()))
    result = strategy.start(grid, initial_arrays, int(run_config["rounds"]))
    if not result.train_metrics_clientapp:
        raise RuntimeError("No node trained, so FedAvg returned the initial arrays.")

    # This baseline needs every node's rows, which a real ServerApp does not have.
    training_set, test_set = load_data()
    centralised_model = fit_centralised(*training_set)
    federated_model = make_model(result.arrays.to_numpy_ndarrays())
    federated_weights = np.append(*get_arrays(federated_model))
    centralised_weights = np.append(*get_arrays(centralised_model))
    max_difference = np.abs(federated_weights - centralised_weights).max()
    federated_accuracy = federated_model.score(*test_set)
    centralised_accuracy = centralised_model.score(*test_set)
    print(f"Accuracy {federated_accuracy:.4f}, and {centralised_accuracy:.4f} if pooled.")
    print(f"Largest gap to a pooled coefficient: {max_difference:.1e}")
