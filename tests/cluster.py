"""A real Dask cluster of local processes. Import the `cluster` fixture into a test module to use it."""

import atexit
import functools
import os
import signal

import pytest


@functools.cache
def _started():
    """One cluster for the whole session, however many modules import the fixture."""
    from distributed import LocalCluster

    local = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=50,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    )  # fmt: skip
    atexit.register(local.close)
    return local


class Cluster:
    def __init__(self, local):
        self.local = local
        self.address = local.scheduler_address

    def kill_a_worker(self):
        """End a worker as a crash would. Its nanny starts another."""
        os.kill(next(iter(self.local.workers.values())).pid, signal.SIGKILL)


@pytest.fixture
def cluster():
    local = _started()
    local.wait_for_workers(2)
    return Cluster(local)
