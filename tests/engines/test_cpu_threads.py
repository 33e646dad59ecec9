from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from env_runners.engines.openmp_pool import dismiss_workers


def test_dismissed_workers_end_and_new_ones_come_when_needed():
    def workers_for_a_sum():
        before = {thread.id for thread in psutil.Process().threads()}
        assert torch.ones(10**6).sum() == 10**6
        return {thread.id for thread in psutil.Process().threads()} - before

    def twice():
        torch.get_num_threads()  # A thread takes its count from torch when it first asks.
        torch.set_num_threads(2)
        dismiss_workers()
        first = workers_for_a_sum()
        assert not workers_for_a_sum()
        dismiss_workers()
        return first, workers_for_a_sum()

    usual = torch.get_num_threads()
    with ThreadPoolExecutor(1) as thread:
        first, second = thread.submit(twice).result()
    torch.set_num_threads(usual)
    assert first and second and first.isdisjoint(second)
