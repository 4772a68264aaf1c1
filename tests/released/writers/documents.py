"""Writes samples of what is stored outside run directories: fleet documents and a workload."""

import json
from pathlib import Path

import msgspec

from spits.decoding import encode
from spits.settings import RunSettings
from spits.store.status import read_status
from spits.task_resources import ResourceRequirements
from spits_apps.datacenter.trace.prepare import prepare_workload
from spits_infra.run_spec import CloudRunSpec, HeadStatus
from spits_optimizer.config import encode_fleet_config
from spits_optimizer.providers.aws.config import AwsFleetConfig
from spits_optimizer.providers.aws.registry import RunRegistration
from tests.datacenter.clusters import FINISH, SCHEDULE, SUBMIT, format_task_event, write_trace
from tests.optimizer.harness import FleetHarness


def write_fleet_samples(sample_directory):
    harness = FleetHarness(policy="auto")
    harness.run_minutes(8)
    stored = {"state": harness.store.read_state(), "orders": harness.store.read_directives()}
    stored |= {f"record#{entry.number:010}": entry for entry in harness.store.read_history()}
    (sample_directory / "fleet.json").write_text(json.dumps(stored, default=encode) + "\n")
    fleet = AwsFleetConfig(
        instances=2, types=("c5.*",), max_cost=1, region="us-east-1", run="r", launch_template="t"
    )
    (sample_directory / "registration.json").write_text(
        RunRegistration(fleet, harness.now).to_json() + "\n"
    )
    order = CloudRunSpec(
        run_id="r",
        job_name="Squares",
        created_at=harness.now,
        client_host="laptop",
        cwd="/project",
        script_path=None,
        python_version="3.11",
        settings=RunSettings(retries=5),
        requirements=ResourceRequirements(),
        inputs=[],
        input_urls=[],
        outputs=["/project/out"],
        fleet_settings=encode_fleet_config(fleet),
    )
    (sample_directory / "order.json").write_bytes(msgspec.json.encode(order))
    report = HeadStatus(run_status=read_status(sample_directory / "job"), is_saved=True)
    (sample_directory / "report.json").write_bytes(msgspec.json.encode(report))


def write_workload_sample(sample_directory):
    events = [
        format_task_event(700, SUBMIT),
        format_task_event(710, SCHEDULE, host=5),
        format_task_event(1100, FINISH, host=5),
    ]
    write_trace(Path("trace"), events)
    prepare_workload(Path("trace"), sample_directory / "workload")
