from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pdeguard.training.device import threads_for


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
