from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pdeguard.training.budget import Budget
from pdeguard.training.loop import fit
from pdeguard.training.threads import Race, threads_for


@pytest.fixture(autouse=True)
def _two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def in_a_new_thread(work=torch.get_num_threads):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def small_job():
    with threads_for(10):
        inside = torch.get_num_threads()
    return inside, torch.get_num_threads()


def test_a_small_job_takes_one_thread_and_leaves_other_threads_theirs():
    with threads_for(10):
        assert small_job() == (1, 1)
        assert in_a_new_thread() == 2
        assert in_a_new_thread(small_job) == (1, 2)
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == in_a_new_thread() == 2


def test_a_large_job_or_a_failed_one_changes_nothing():
    with threads_for(10**6):
        assert torch.get_num_threads() == 2
    with pytest.raises(KeyError), threads_for(10):
        raise KeyError
    assert torch.get_num_threads() == 2


def test_steps_go_to_the_quicker_number_of_threads_as_the_machine_changes(monkeypatch):
    clock, race = [0.0], Race()
    monkeypatch.setattr("pdeguard.training.threads.perf_counter", lambda: clock[0])
    for on_two in (0.6, 10.0, 0.6):  # seconds a step, beside 1 on one thread
        start = clock[0]
        for step in range(3000):
            with race.step():
                clock[0] += (on_two if torch.get_num_threads() == 2 else 1.0) * (1 if step % 20 else 5)
        assert clock[0] - start < 1.25 * min(on_two, 1.0) * (3000 + 4 * 150)


def test_only_a_budget_in_time_changes_the_number_of_threads():
    model, seen = torch.nn.Linear(1, 1), []

    def loss(_):
        seen.append(torch.get_num_threads())
        return model.weight.square().sum()

    fit(model, loss, Budget(steps=5), job="")
    assert seen == [2] * 5
    fit(model, loss, Budget.of(1, None, default_minutes=1).at_most(5), job="")
    assert seen[5] == 1 and torch.get_num_threads() == 2
