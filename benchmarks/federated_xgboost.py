"""Train with XGBoost's federated mode: a server, and one worker process per CSV file.

python benchmarks/federated_xgboost.py PORT MODEL.json PEER.csv...

Requires xgboost==3.2.0, the last release in which federated mode works. Each file has a column
`target` of 0 or 1. The server sums exact histograms, with no secure aggregation, noise or TLS.
It cannot bind to loopback only, so this runs only in a network namespace with no other interface.
"""

import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from multiprocessing import Process

XGBOOST_VERSION = "3.2.0"
TREE_COUNT = 200
PARAMETERS = {"objective": "binary:logistic", "max_depth": 6, "eta": 0.15, "nthread": 1}


def require_xgboost_version() -> None:
    """Exit with installation instructions unless `XGBOOST_VERSION` is installed."""
    try:
        installed_version = version("xgboost")
    except PackageNotFoundError:
        installed_version = "none"
    if installed_version != XGBOOST_VERSION:
        sys.exit(
            f"XGBoost's federated mode last works in {XGBOOST_VERSION}, and the installed version "
            f"is {installed_version}. Run `pip install xgboost=={XGBOOST_VERSION}` (not "
            "`xgboost-cpu`), or pass --no-rival to trees.py."
        )


def train_worker(port: int, worker_count: int, rank: int, csv_path: str, model_path: str) -> None:
    """Train on `csv_path` as worker `rank` of the server at `port`. Rank 0 writes `model_path`."""
    import pandas as pd
    import xgboost
    from xgboost.collective import CommunicatorContext

    x = pd.read_csv(csv_path, engine="pyarrow")
    y = x.pop("target")
    with CommunicatorContext(
        dmlc_communicator="federated",
        federated_server_address=f"127.0.0.1:{port}",
        federated_world_size=worker_count,
        federated_rank=rank,
    ):
        model = xgboost.train(PARAMETERS, xgboost.DMatrix(x, y, nthread=1), TREE_COUNT)
    if rank == 0:
        model.save_model(model_path)


def main(port: str, model_path: str, *csv_paths: str) -> None:
    require_xgboost_version()
    if len(subprocess.check_output(["ip", "-o", "link", "show", "up"]).splitlines()) > 1:
        sys.exit("XGBoost's server would listen on every interface. Start it as trees.py does.")
    # Imported after the version check, because later releases remove the federated module.
    import xgboost
    from xgboost.federated import run_federated_server

    if not xgboost.build_info()["USE_FEDERATED"]:
        sys.exit("This XGBoost has no federated mode. Install `xgboost`, not `xgboost-cpu`.")
    Process(target=run_federated_server, args=(len(csv_paths), int(port)), daemon=True).start()
    workers = [
        Process(target=train_worker, args=(int(port), len(csv_paths), rank, csv_path, model_path))
        for rank, csv_path in enumerate(csv_paths)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main(*sys.argv[1:])
