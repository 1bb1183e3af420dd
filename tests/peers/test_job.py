"""Reproducibility of a job's result."""

from federations import make_jobs, make_row_partitions
from threadpoolctl import threadpool_limits

from peerfit.core.serialisation import pack_value
from peerfit.datasets.builtin import load_wdbc
from peerfit.peers.local_runtime import run_jobs_locally


def test_guarded_model_is_independent_of_blas_thread_count():
    def train_serialised_model(thread_count):
        with threadpool_limits(thread_count):
            jobs = make_jobs(make_row_partitions(load_wdbc(), 2, 0.1))
            return pack_value(run_jobs_locally(jobs)[0].model)

    assert train_serialised_model(1) == train_serialised_model(2)
