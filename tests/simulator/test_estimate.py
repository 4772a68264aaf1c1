import os
from pathlib import Path

import pytest

from spits_optimizer.config import FleetConfig
from spits_optimizer.estimate.forecast import compute_forecast
from spits_optimizer.estimate.price_sources import PriceCatalog
from spits_optimizer.model import InstanceTypeSpec, SpotPrice
from tests.processes import read_lines

FLEET = """
region = "us-east-1"
instances = 4
types = ["c5.*", "m5.4xlarge"]
max_cost = 1000
"""
JOB = """
class Job(SumJob):
    def __init__(self, size: int = 10): self.size = size
    def tasks(self): return (n for n in range(self.size))
    def setup_worker(self): self.ready = True
    def work(self, task):
        append_line("timed", task)
        time.sleep(0.02 * self.ready)
    def begin(self): append_line("committed", 0)
"""
NO_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


@pytest.mark.long
def test_forecast_median_matches_closed_form():
    fleet = FleetConfig(
        instances=10, types=("c5.4xlarge",), max_cost=5.1, deadline=None, disk_gb=1e-9
    )
    specs, spot_prices = (
        {"c5.4xlarge": InstanceTypeSpec("c5.4xlarge", 16)},
        [SpotPrice("c5.4xlarge", "a", 0.245)],
    )
    catalog = PriceCatalog("", specs, spot_prices, {"c5.4xlarge": 0.745})
    with_reference, without_reference = (
        compute_forecast(fleet, catalog, 115_200, [10.0] * 50, 0, 0, reference_family)
        for reference_family in ("c5", None)
    )
    assert with_reference.seconds[1] == pytest.approx(7200 + 90, rel=0.05)
    assert (with_reference.cost[1], with_reference.on_demand_cost[1]) == pytest.approx(
        (5.06, 15.2), rel=0.05
    )
    assert 0.3 < with_reference.within_max_cost < 0.7
    assert (
        1
        < with_reference.cost[2] / with_reference.cost[0]
        < 1.4
        < without_reference.cost[2] / without_reference.cost[0]
    )


def start_estimate(sandbox, *arguments, **options):
    sandbox.write_file("fleet.toml", FLEET)
    sandbox.write_job(JOB)
    common_arguments = ["estimate", "--config", "fleet.toml", "--sample-time", "1s"]
    return sandbox.start_spits(*common_arguments, *arguments, **options)


def test_estimate_samples_whole_job_uses_live_prices_and_commits_nothing(aws, sandbox):
    summary = (
        start_estimate(sandbox, "--json", "--", "run", "job.py", "--", "--size", 100_000)
        .assert_exit_status()
        .summary
    )
    assert (summary["tasks"], summary["simulated"]) == (100_000, True) and summary[
        "prices"
    ].startswith("live")
    assert summary["cpu_seconds"] >= 2000 and max(map(int, read_lines("timed"))) > 50_000
    assert (
        summary["cost"] == sorted(summary["cost"])
        and summary["cost"][1] < summary["on_demand_cost"][1]
    )
    assert sorted(os.listdir()) == ["fleet.toml", "job.py", "prelude.py", "timed"]
    assert all(action.startswith(("Describe", "Get")) for action in aws.calls)


@pytest.mark.long
def test_estimate_without_credentials_reports_price_source(sandbox):
    env = os.environ | NO_CREDENTIALS
    built_in = start_estimate(
        sandbox, "--", "pi", "--blocks", 5, "--workers", 9, env=env
    ).assert_exit_status()
    assert "No AWS credentials" in built_in.err
    assert all(
        part in built_in.out for part in ("built in", "2023-12-01", "Simulated", "On demand")
    )
    Path("p.csv").write_text("type,zone,price\nc5.9xlarge,us-east-1a,0.5\n")
    assert (
        "p.csv"
        in start_estimate(sandbox, "--prices", "p.csv", "--", "run", "job.py")
        .assert_exit_status()
        .out
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("", "Give a job after --"),
        ("--like pentium -- pi", "EC2 family"),
        ("-- run job.py -- --size 0", "no tasks"),
    ],
)
def test_invalid_usage_is_reported(sandbox, arguments, phrase):
    start_estimate(sandbox, *arguments.split(), env=os.environ | NO_CREDENTIALS).assert_usage_error(
        phrase
    )


@pytest.mark.long
def test_forecast_is_at_least_longest_task():
    catalog = PriceCatalog(
        "", {"c5.xlarge": InstanceTypeSpec("c5.xlarge", 4)}, [SpotPrice("c5.xlarge", "a", 0.1)], {}
    )
    fleet = FleetConfig(instances=2, types=("c5.xlarge",), max_cost=1.0)
    forecast = compute_forecast(fleet, catalog, 4, [3000, 1, 1, 1], 0, 0, "c5")
    assert forecast.seconds[1] == pytest.approx(3090, rel=0.05)
