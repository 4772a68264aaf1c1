import importlib.metadata
import json
import os
import queue
import sys
import threading
import time
import zipfile
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from spits import UsageError
from spits.store.file_io import lock_file
from spits.store.status import RunStatus, WorkerStatus, write_status
from spits_infra.publisher import SAVED_MARKER_NAME, StatusPublisher
from spits_lambda import handler as handler_module
from spits_lambda.handler import handler
from spits_optimizer.providers.aws.metrics import CloudWatchMetrics
from spits_optimizer.providers.aws.store import DynamoStateStore
from tests.optimizer.aws_mock import PAPER_TYPES, REGION

SCHEDULED_EVENT = {"source": "aws.events", "detail-type": "Scheduled Event", "detail": {}}
SETTINGS = {
    "AWS_REGION": REGION,
    "SPITS_RUN": "ours",
    "SPITS_POLICY": "batch",
    "SPITS_INSTANCES": "2",
    "SPITS_TYPES": "c5.4xlarge, m5.4xlarge",
    "SPITS_LAUNCH_TEMPLATE": "workers",
    "SPITS_MAX_COST_PER_DAY": "100",
}
# Synthetic speeds, with which c5.9xlarge does 12% more work per dollar than any other type.
SPEED_PER_VCPU = {"c4": 8, "c5": 10, "d2": 6, "m4": 6, "m5": 9, "r4": 6, "c5.9xlarge": 11.2}


@pytest.fixture
def set_environment(aws, monkeypatch):
    def set_environment(**settings):
        for name, value in (SETTINGS | settings).items():
            monkeypatch.setenv(name, value)

    for name in [name for name in os.environ if name.startswith("SPITS_")]:
        monkeypatch.delenv(name)
    set_environment()
    handler_module._get_reconciler.cache_clear()
    return set_environment


def build_notice_event(detail_type, instance_id):
    return {"source": "aws.ec2", "detail-type": detail_type, "detail": {"instance-id": instance_id}}


@pytest.mark.long
def test_paper_fleet_converges_on_best_type_and_terminates_with_job(aws, set_environment, tmp_path):
    set_environment(
        SPITS_INSTANCES="15",
        SPITS_TYPES=",".join(PAPER_TYPES),
        SPITS_MAX_COST_PER_DAY="",
        SPITS_MAX_COST="50",
        SPITS_INTERVAL="0s",
    )
    head_id = aws.start_instance({"spits:run": "ours", "spits:role": "head"})
    metrics = CloudWatchMetrics(aws.create_client("cloudwatch"), "ours")
    store = DynamoStateStore(aws.create_client("dynamodb"), "spits", "ours")
    lock, reported_ids = lock_file(tmp_path / "lock"), {head_id}

    def publish_status(instance_id, status):
        write_status(tmp_path, status)
        assert StatusPublisher(metrics, instance_id, tmp_path).publish_status(time.time())

    publish_status(head_id, RunStatus(job="ncrs", total=9000, seconds_left=1500))
    for iteration in range(20):
        response = handler(SCHEDULED_EVENT)
        assert (response["status"], response["phase"], response["problems"]) == (
            "ok",
            "running",
            [],
        )
        workers = {
            instance_id: instance
            for instance_id, instance in aws.list_running_instances().items()
            if instance_id != head_id
        }
        types = Counter(instance["InstanceType"] for instance in workers.values())
        assert iteration or types == Counter(PAPER_TYPES)
        assert len(workers) <= 15 + 4
        if types == {"c5.9xlarge": 15}:
            break
        for instance_id in workers.keys() - reported_ids:
            instance_type = workers[instance_id]["InstanceType"]
            vcpus = 4 * int(instance_type.partition(".")[2].removesuffix("xlarge"))
            rate = (
                1e7 * vcpus * SPEED_PER_VCPU.get(instance_type, SPEED_PER_VCPU[instance_type[:2]])
            )
            status = WorkerStatus(
                name=instance_id, host="h", pid=1, slots=vcpus, state="working", joined=True
            )
            status.rate_mean, status.rate_stddev = rate, rate / 100
            publish_status(instance_id, status)
            reported_ids.add(instance_id)
        if drain_ids := list(store.read_directives().drain_ids):
            aws.ec2.terminate_instances(InstanceIds=drain_ids)  # Simulates their power-off.
    assert types == {"c5.9xlarge": 15}
    assert {instance["Placement"]["AvailabilityZone"] for instance in workers.values()} == {
        "us-east-1b"
    }
    assert len(reported_ids) - 1 == 15 + 14

    publish_status(head_id, RunStatus(job="ncrs", state="done"))
    assert handler(SCHEDULED_EVENT)["phase"] == "saving"
    assert list(aws.list_running_instances()) == [head_id]
    (tmp_path / SAVED_MARKER_NAME).touch()
    publish_status(head_id, RunStatus(job="ncrs", state="done"))
    assert handler(SCHEDULED_EVENT)["phase"] == "done"
    assert not aws.list_running_instances()
    lock.close()


def test_duplicate_notices_launch_once_and_other_instances_are_ignored(
    aws, set_environment, capsys
):
    handler(SCHEDULED_EVENT)
    worker_id, foreign_id = min(aws.list_running_instances()), aws.start_instance({"a": "b"})
    for detail_type in (
        "EC2 Instance Rebalance Recommendation",
        "EC2 Spot Instance Interruption Warning",
    ):
        for _ in range(2):
            assert handler(build_notice_event(detail_type, worker_id))["status"] == "ok"
            assert handler(build_notice_event(detail_type, foreign_id))["status"] == "ignored"
    assert aws.calls["RunInstances"] == 2 + 1 + 1
    assert foreign_id in aws.list_running_instances()
    logs = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert {log["run"] for log in logs} == {"ours"}
    assert [log["instance"] for log in logs if log.get("kind") == "notice"] == [
        worker_id,
        worker_id,
    ]


def test_handler_reports_busy_while_state_lock_is_held(aws, set_environment):
    DynamoStateStore(aws.create_client("dynamodb"), "spits", "ours").acquire_lock(
        "other", time.time(), 60
    )
    assert handler(SCHEDULED_EVENT)["status"] == "busy"
    assert not aws.list_running_instances()


def test_dry_run_makes_only_read_calls(aws, set_environment):
    set_environment(SPITS_DRY_RUN="True")
    response = handler({})
    assert response["dry_run"]
    assert [event["kind"] for event in response["events"]].count("launched") == 2
    assert all(action.startswith(("Describe", "Get")) for action in aws.calls)


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"SPITS_MAX_COTS": "5"}, 'Did you mean "SPITS_MAX_COST"'),
        ({"SPITS_INSTANCES": "many"}, "SPITS_INSTANCES must be a whole number"),
        ({"SPITS_MAX_COST_PER_DAY": "inf"}, "SPITS_MAX_COST_PER_DAY must be a number"),
        ({"SPITS_MAX_COST_PER_DAY": ""}, "SPITS_MAX_COST is missing"),
        ({"SPITS_RUN": ""}, "SPITS_RUN"),
        ({"SPITS_RUN": "*"}, "SPITS_RUN"),
        ({"SPITS_DRY_RUN": "maybe"}, "SPITS_DRY_RUN must be true or false"),
    ],
)
def test_invalid_environment_error_names_variable(aws, set_environment, capsys, settings, phrase):
    set_environment(**settings)
    with pytest.raises(UsageError, match=phrase):
        handler(SCHEDULED_EVENT)
    assert phrase in json.loads(capsys.readouterr().out)["message"]
    assert not aws.calls


class FakeRuntimeApi(HTTPServer):
    """A fake Lambda runtime API that delivers one event and collects the response."""

    def __init__(self):
        self.events, self.responses = [SCHEDULED_EVENT], queue.SimpleQueue()
        super().__init__(("127.0.0.1", 0), self.RuntimeRequestHandler)

    class RuntimeRequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.server.events:
                self.send_json(200, json.dumps(self.server.events.pop()).encode())

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.server.responses.put((self.path.rpartition("/")[2], json.loads(body)))
            self.send_json(202, b"{}")

        def send_json(self, status, body):
            self.send_response(status)
            self.send_header("Lambda-Runtime-Aws-Request-Id", "request-1")
            self.send_header("Lambda-Runtime-Deadline-Ms", str(int(time.time() * 1000) + 90_000))
            self.send_header("Lambda-Runtime-Invoked-Function-Arn", "arn:test")
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass


@pytest.mark.skipif(sys.platform != "linux", reason="awslambdaric")
def test_zip_runs_in_lambda_runtime_with_only_boto3(aws, sandbox):
    for name in ("a.zip", "b.zip"):
        sandbox.start_spits("lambda-zip", "-o", name).assert_exit_status()
    assert Path("a.zip").read_bytes() == Path("b.zip").read_bytes()
    assert Path("a.zip").stat().st_size < 5e6
    with zipfile.ZipFile("a.zip") as archive:
        assert all(name.endswith(".py") for name in archive.namelist())
        archive.extractall("task")
    Path("runtime").mkdir()
    boto3_packages = [
        "boto3",
        "botocore",
        "s3transfer",
        "jmespath",
        "python-dateutil",
        "six",
        "urllib3",
    ]
    for package in map(
        importlib.metadata.distribution,
        [*boto3_packages, "awslambdaric", "simplejson", "snapshot-restore-py"],
    ):
        for top_level_name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            Path("runtime", top_level_name).symlink_to(package.locate_file(top_level_name))

    with FakeRuntimeApi() as api:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("SPITS_")}
        env |= SETTINGS | {"AWS_LAMBDA_RUNTIME_API": f"127.0.0.1:{api.server_port}"}
        env["PYTHONPATH"] = str(Path("runtime").absolute())
        # -S excludes site-packages.
        runtime = sandbox.start_python(
            "-S", "-m", "awslambdaric", "spits_lambda.handler.handler", cwd="task", env=env
        )
        try:
            outcome, response = api.responses.get(timeout=60)
        finally:
            runtime.kill()
            api.shutdown()
        assert sandbox.start_python(
            "-S", "-c", "import spits_lambda.reporter", cwd="task", env=env
        ).assert_exit_status()
    assert (outcome, response.get("status"), response.get("problems")) == ("response", "ok", []), (
        response
    )
    assert len(aws.list_running_instances()) == 2
    assert '"request": "request-1"' in runtime.out
