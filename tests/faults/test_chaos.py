import pytest

from tests.benchmarks.chaos import Run
from tests.support.cluster import Cluster

PLAN = [
    ("restart", "worker", 0),
    ("restart", "worker", 1),
    ("kill", "worker", 0),
    ("hang", "worker", 1),
    ("kill", "gateway", 1),
    ("pause", "voices", 0),
    ("kill", "broker", 0),
    ("pause", "broker", 1),
]


@pytest.mark.slow
async def test_the_chaos_run_in_its_short_form(tmp_path):
    with Cluster(tmp_path) as cluster:
        run = Run(cluster, "tone")
        counts = await run.faults(PLAN, seconds=0, down_seconds=4)
    assert counts == dict.fromkeys(counts, 0)
    results = {(each.kind, each.result) for each in run.outcomes}
    assert results >= {("speech", "whole"), ("speech", "failed"), ("upload", "whole"), ("voice", "whole")}
    assert results >= {("paused speech", "whole"), ("large upload", "whole")}
