"""Metric reporting: the publisher of a SPITS run, and `Reporter` for other workers."""

import os
import time
from pathlib import Path

import pytest

from spits import throughput
from spits.store.status import RunStatus, WorkerStatus, WorkerSummary
from spits_infra.publisher import build_heartbeat, build_job_progress
from spits_lambda.reporter import Reporter
from spits_optimizer.providers.aws.metrics import CloudWatchMetrics
from spits_optimizer.providers.aws.store import DynamoStateStore
from spits_optimizer.state import FleetState, InstanceRecord
from tests.optimizer.aws_mock import REGION
from tests.processes import wait_until


def list_metric_dimensions(aws, name):
    cloudwatch = aws.create_client("cloudwatch")
    metrics = cloudwatch.list_metrics(Namespace="SPITS", MetricName=name)["Metrics"]
    return [
        {dimension["Name"]: dimension["Value"] for dimension in metric["Dimensions"]}
        for metric in metrics
    ]


@pytest.mark.long
def test_publisher_sends_rate_and_progress_after_cloudwatch_outage(aws, sandbox):
    sandbox.write_job(
        """
        class Job(SumJob):
            size = 1
            def work(self, task):
                while not os.path.exists("go"):
                    spits.count(1)
                    time.sleep(0.01)
                return 5
        """
    )
    run = sandbox.start_run(workers=0)
    worker = sandbox.start_worker("--price", 0.5, "--dir", "worker")
    aws.inject_error("PutMetricData", "AccessDenied", status=403)
    options = ["--run", "ours", "--region", REGION, "--every", 0.2, "--instance-id"]
    publishers = [
        sandbox.start_python("-m", "spits_infra.publisher", directory, *options, instance_id)
        for directory, instance_id in (("run", "i-head"), ("worker", "i-worker"))
    ]
    wait_until(lambda: all("PutMetricData" in publisher.err for publisher in publishers))
    aws.overrides.clear()
    metrics = CloudWatchMetrics(aws.create_client("cloudwatch"), "ours")
    assert wait_until(lambda: list_metric_dimensions(aws, "UnitsPerDollar"))[0] == {
        "Run": "ours",
        "InstanceId": "i-worker",
    }
    heartbeat = metrics.get_heartbeats(["i-worker"], time.time())["i-worker"]
    assert 0 < heartbeat.rate_mean <= 100
    assert heartbeat.rate_stddev is not None
    assert metrics.get_progress("i-head", time.time()).total_tasks == 1
    Path("go").touch()
    run.assert_exit_status()
    worker.assert_exit_status()
    wait_until(lambda: metrics.get_progress("i-head", time.time()).state == "saving")
    for publisher in publishers:
        assert publisher.poll() is None
        assert "Traceback" not in publisher.err
        publisher.kill()


@pytest.mark.parametrize("overrides", [{"state": "starting"}, {"joined": False}, {"updated": 0}])
def test_inactive_worker_sends_no_heartbeat(overrides):
    fields = {
        "name": "w",
        "host": "h",
        "pid": 1,
        "slots": 1,
        "state": "working",
        "joined": True,
        "updated": 99,
    }
    assert build_heartbeat(WorkerStatus(**fields), 100)
    assert build_heartbeat(WorkerStatus(**fields | overrides), 100) is None


def test_task_seconds_is_derived_from_rates():
    worker = WorkerSummary(name="w", host="h", pid=1, slots=4, busy=2, rate_mean=40)
    status = RunStatus(job="j", computed=5, units=3000, workers=[worker])
    assert build_job_progress(status, False, 0).task_seconds == 60


def test_reporter_publishes_rate_and_follows_directives(aws, monkeypatch):
    monkeypatch.setattr(throughput, "WINDOW_SECONDS", 0.01)
    store = DynamoStateStore(aws.create_client("dynamodb"), "spits", "ours")
    metrics = CloudWatchMetrics(aws.create_client("cloudwatch"), "ours")
    store.acquire_lock("test", 0, 1)
    with Reporter("ours", "i-1", slots=4, price=2.0, region=REGION, every=0.05) as reporter:
        assert (
            wait_until(lambda: metrics.get_heartbeats(["i-1"], time.time()))["i-1"].rate_mean
            is None
        )
        reporter.add(units=50, seconds=2)
        wait_until(lambda: list_metric_dimensions(aws, "UnitsPerDollar"))
        assert metrics.get_heartbeats(["i-1"], time.time())["i-1"].rate_mean == 100
        assert not reporter.should_stop
        draining = {"i-1": InstanceRecord("i-1", "t", "z", True, 1, 0, stage="draining")}
        for state, expected_stop in [
            (FleetState(lease_expires_at=time.time() + 600, instances=draining), True),
            (FleetState(lease_expires_at=time.time() + 600), False),
            (FleetState(lease_expires_at=time.time() - 1), True),
        ]:
            store.save_state("test", state)
            wait_until(lambda: reporter.should_stop == expected_stop)  # noqa: B023


def test_reporter_without_directives_stops_after_one_run_lease(caplog, monkeypatch):
    assert os.environ["AWS_ENDPOINT_URL"].endswith(":9")
    with Reporter("ours", "i-1", region=REGION) as reporter:
        with reporter.task(units=3):
            wait_until(lambda: "got no answer" in caplog.text)
        assert not reporter.should_stop
        monkeypatch.setattr("spits_lambda.reporter.RUN_LEASE_SECONDS", 0)
        assert reporter.should_stop
