"""The benchmark of a large cluster, made small. It checks what happens, and not how fast."""

import pytest

from benchmarks.scale import Scenario, simulate
from tests.folders import save_tiny_model

pytestmark = pytest.mark.cluster


def test_a_run_goes_on_while_its_runners_keep_restarting(local_ray, tmp_path):
    model = save_tiny_model(tmp_path, max_position_embeddings=1024)
    sizes = {"length": 100, "runners": 40, "learners": 4, "groups": 640, "speed_up": 200}
    sizes["max_failures"] = 1000  # Kills go by the clock, so a busy machine gets many more.
    means = simulate(Scenario(restarts=True, rows=640, warm_up=1, iterations=3, **sizes), model)
    assert means["Recoveries"] > 0
    tokens = means["Million tokens a second"] * 1e6 * means["Seconds"]
    assert tokens == pytest.approx(640 * 8 * 100, rel=0.03)
