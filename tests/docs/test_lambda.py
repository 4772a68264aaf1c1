"""The manual's Lambda and Reporter examples, against moto."""

import functools
import os
import shlex
import shutil
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from spits_lambda import reporter
from spits_lambda.handler import handler
from spits_optimizer.providers.aws.config import parse_fleet_environment, read_fleet_config
from spits_optimizer.providers.aws.metrics import CloudWatchMetrics
from spits_optimizer.providers.aws.store import DynamoStateStore
from spits_optimizer.state import FleetState, InstanceRecord
from tests.docs.code_blocks import get_code_block
from tests.processes import read_lines, wait_until

WORKER_SOURCE = get_code_block("docs/how-to/own-workers.md", "with Reporter")
CLOUD_INIT_STUB = '[ "$*" = "query instance_id" ] && echo i-1'


@pytest.fixture
def store(aws):
    store = DynamoStateStore(aws.create_client("dynamodb"), "spits", "survey-7")
    store.acquire_lock("test", 0, 1)
    return store


@pytest.fixture
def metrics(aws):
    return CloudWatchMetrics(aws.create_client("cloudwatch"), "survey-7")


def test_environment_variables_match_settings_file_in_dry_run(aws, tmp_path, monkeypatch):
    variables = dict(
        assignment.split("=")
        for assignment in get_code_block("docs/reference/lambda.md", "SPITS_RUN=").split()
    )
    for name, value in (variables | {"AWS_REGION": "us-east-1"}).items():
        monkeypatch.setenv(name, value)
    (settings := tmp_path / "fleet.toml").write_text(
        get_code_block("docs/how-to/own-workers.md", "launch_template")
    )
    assert parse_fleet_environment(os.environ) == replace(read_fleet_config(settings), dry_run=True)
    aws.ec2.create_launch_template(
        LaunchTemplateName="my-workers", LaunchTemplateData={"ImageId": aws.image}
    )
    response = handler({})
    assert response["dry_run"] and response["events"] and not aws.list_running_instances()


def test_queue_worker_reports_and_stops_when_run_lease_expires(store, metrics, monkeypatch):
    queue, processed = ["second", "first"], []

    def next_message():
        if queue:
            return queue.pop()
        wait_until(lambda: metrics.get_heartbeats(["i-1"], time.time()))
        store.save_state("test", FleetState(lease_expires_at=time.time() - 1))
        return None

    my_app = SimpleNamespace(next_message=next_message, process=processed.append)
    monkeypatch.setitem(sys.modules, "my_app", my_app)
    monkeypatch.setattr(sys, "argv", ["worker.py", "i-1"])
    monkeypatch.setattr(reporter, "Reporter", functools.partial(reporter.Reporter, every=0.05))
    exec(WORKER_SOURCE, {})
    assert processed == ["first", "second"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("my_app", "exit_status"), [("next_message = process = list", 0), ("raise SystemExit(7)", 7)]
)
def test_user_data_shuts_down_after_drain_or_crash(sandbox, store, my_app, exit_status):
    draining = {"i-1": InstanceRecord("i-1", "t", "z", True, 1, 0, stage="draining")}
    store.save_state("test", FleetState(lease_expires_at=time.time() + 3600, instances=draining))
    sandbox.write_file("my_app.py", my_app)
    sandbox.write_file("worker.py", WORKER_SOURCE)
    sandbox.write_file("user-data", get_code_block("docs/how-to/own-workers.md", "#!/bin/bash"))
    sandbox.install_stub("shutdown", 'echo "$*" >>shutdowns')
    sandbox.install_stub("cloud-init", CLOUD_INIT_STUB)
    sandbox.install_stub("python3", f'exec {shlex.quote(sys.executable)} "$@"')

    # The real `shutdown` is unreachable: PATH contains only the stubs, and a restricted shell
    # can neither change PATH nor run a program by its path.
    bash, stub_directory = (shutil.which("bash"), "--restricted"), sandbox.root / "bin"
    env = os.environ | {"PATH": str(stub_directory), "BASH_ENV": ""}
    resolved_paths = (
        sandbox.start_process(*bash, "-c", "type -a shutdown cloud-init", env=env)
        .assert_exit_status()
        .out
    )
    assert (
        resolved_paths
        == f"shutdown is {stub_directory}/shutdown\ncloud-init is {stub_directory}/cloud-init\n"
    )
    sandbox.start_process(*bash, "user-data", env=env).assert_exit_status(exit_status)
    assert read_lines("shutdowns") == ["-h now"]


@pytest.mark.long
def test_publisher_reports_finished_run_as_saving(sandbox, metrics):
    sandbox.start_spits(
        "pi", "--blocks", 3, "--size", 10, "--dir", "run", "--workers", 1
    ).assert_exit_status()
    sandbox.install_stub("cloud-init", CLOUD_INIT_STUB)
    sandbox.start_shell(get_code_block("docs/how-to/own-workers.md", "spits_infra.publisher"))
    progress = wait_until(lambda: metrics.get_progress("i-1", time.time()))
    assert (progress.state, progress.total_tasks) == ("saving", 3)
    sandbox.kill_all()
