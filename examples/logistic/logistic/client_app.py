"""A standard ClientApp for logistic regression, with `gossip_mod` added."""

from functools import cache

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from logistic.task import Dataset, fit_one_epoch, fit_proximal, get_arrays, load_data, make_model
from peerfit.strategies.flower import gossip_mod

app = ClientApp(mods=[gossip_mod])
load_cached_data = cache(load_data)


def load_partition(context: Context) -> tuple[Dataset, Dataset]:
    """Return the training and test sets of the node that `context` describes."""
    node_config = context.node_config
    return load_cached_data(int(node_config["partition-id"]), int(node_config["num-partitions"]))


def read_model(message: Message) -> LogisticRegression:
    """Return a model with the arrays in `message`."""
    return make_model(message.content["arrays"].to_numpy_ndarrays())


@app.train()
def train_model(message: Message, context: Context) -> Message:
    """Train the model in `message` on the node's partition, and reply with the new arrays."""
    model = read_model(message)
    (x, y), _ = load_partition(context)
    proximal_mu = message.content["config"].get("proximal-mu")
    if proximal_mu:
        fit_proximal(model, x, y, proximal_mu)
    else:
        fit_one_epoch(model, x, y)
    arrays = ArrayRecord(get_arrays(model))
    metrics = MetricRecord({"num-examples": len(y)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate_model(message: Message, context: Context) -> Message:
    """Reply with the accuracy and log loss of the model in `message` on the node's test set."""
    model = read_model(message)
    _, (x, y) = load_partition(context)
    probabilities = model.predict_proba(x)
    metrics = {
        "accuracy": float((probabilities.argmax(axis=1) == y).mean()),
        "log-loss": float(log_loss(y, probabilities, labels=model.classes_)),
        "num-examples": len(y),
    }
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)
