import os
import socket

import pytest
from cluster import cluster  # noqa: F401

from pdeguard.errors import InputError
from pdeguard.workflows import cluster as module
from pdeguard.workflows.cluster import fan_out


def test_without_a_scheduler_the_work_is_done_here():
    assert list(fan_out(lambda piece: (piece, os.getpid()), "ab")) == [("a", os.getpid()), ("b", os.getpid())]


def test_results_come_in_order_though_a_worker_dies(cluster):  # noqa: F811
    taken, results = [], []
    pieces = (taken.append(i) or (len, i) for i in range(40))  # Dask would take such a tuple for a task
    for square, pid in fan_out(lambda piece: (piece[1] ** 2, os.getpid()), pieces, cluster.address):
        results.append(square)
        assert pid != os.getpid()
        assert len(taken) - len(results) <= 4
        if len(results) == 10:
            cluster.kill_a_worker()
    assert results == [i**2 for i in range(40)]


def test_a_refusal_on_a_worker_reaches_the_caller(cluster):  # noqa: F811
    def refuse(piece):
        raise InputError(f"No {piece}.")

    with pytest.raises(InputError, match="No 3"):
        list(fan_out(refuse, [3], cluster.address))


def test_an_address_where_nothing_listens_is_refused(monkeypatch):
    monkeypatch.setattr(module, "PATIENCE", 0.3)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(InputError, match="No Dask scheduler answers"):
            list(fan_out(abs, [1], address))
