import pytest


@pytest.fixture(autouse=True)
def quick_rewards(reused_reward_workers):
    """tests/rewards and the runs in processes of their own cover a worker's start and end."""
