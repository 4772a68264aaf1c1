"""The search for strategy weights."""

import pytest

from spits_apps.grid import tuning
from spits_apps.grid.jobs import create_replication
from spits_apps.grid.tuning import GridTuning, SearchBudget
from tests.app_simulation.in_process import run_job_in_process
from tests.grid.grids import load_grid_text

# No single strategy accounts for both cluster b's failure rate and the queue lengths.
ONE_UNRELIABLE_CLUSTER = """
    load = { jobs = 600, offered = 0.5, runtime = { kind = "exponential", mean = "2h" } }
    defaults = { uplink_mbps = 100, mttr = "1m" }
    cluster = [{ name = "a", nodes = 8, mtbf = "900h" }, { name = "b", nodes = 8, mtbf = "7h" }]
"""


@pytest.mark.long
def test_tuned_weights_outperform_single_strategies_on_holdout(tmp_path, monkeypatch):
    rng_keys = []

    def create_and_record_replication(grid, rng_key):
        rng_keys.append(rng_key)
        return create_replication(grid, rng_key)

    monkeypatch.setattr(tuning, "create_replication", create_and_record_replication)
    grid = load_grid_text(tmp_path, ONE_UNRELIABLE_CLUSTER)
    budget = SearchBudget(search_count=2, generation_count=4, replications_per_search=3)
    job = GridTuning(grid, "turnaround_hours", budget, replication_count=10, seed=0)
    document = run_job_in_process(job).document
    assert document["verdict"] == "better" and document["gain"] > document["gain_ci"]

    holdout_keys = rng_keys[-10:]
    search_and_selection_keys = rng_keys[:9] + rng_keys[19:28]
    assert len(set(holdout_keys)) == 10
    assert set(holdout_keys).isdisjoint(search_and_selection_keys)
    recomputed_metrics = [
        create_replication(grid, rng_key).evaluate_strategy(document["weights"]).overall
        for rng_key in holdout_keys
    ]
    holdout_results = job.aggregate_results().best_candidate.holdout_results
    assert recomputed_metrics == [metrics.overall for metrics in holdout_results.replications]
