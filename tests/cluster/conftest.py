import pytest
import ray


@pytest.fixture
def no_ray():
    """For tests that start a cluster of their own."""
    ray.shutdown()
    yield
    ray.shutdown()
