"""Deploying, destroying, and the checks before a launch. No instance boots here."""

import functools
import hashlib
import json
import os
import re
import time
from importlib import metadata
from itertools import count
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from spits.cli.main import main
from spits.store.status import RunStatus
from spits_infra.aws.account import AwsAccount
from spits_infra.aws.s3 import S3ObjectStore
from spits_infra.aws.stacks import read_template
from spits_infra.client.runs import CloudRun
from spits_infra.object_store import ObjectInfo
from spits_infra.run_spec import HeadStatus, OutputFile
from spits_lambda.handler import handler
from spits_optimizer.providers.aws.store import DynamoStateStore
from tests.cloud import policies
from tests.optimizer.aws_mock import REGION

RUN_ARGUMENTS = ("run", "--config", "fleet.toml")
get_cached_distributions = functools.cache(metadata.packages_distributions)


def find_run(run_id):
    return CloudRun.find_by_id(AwsAccount(REGION), run_id)


@pytest.fixture
def run_cloud(client, capsys, monkeypatch):
    """Run `spits cloud` in this process. It returns stdout, or stderr if `status` is not 0."""
    client.region.boots_instances = False
    monkeypatch.setattr("spits_infra.client.runs.POLL_SECONDS", 0.01)
    monkeypatch.setenv("AWS_REGION", REGION)
    monkeypatch.setattr(metadata, "packages_distributions", get_cached_distributions)

    def run_command(*arguments, status=0):
        capsys.readouterr()
        exit_status = main(["cloud", *arguments])
        captured = capsys.readouterr()
        assert exit_status == status, captured.err
        return captured.err if status else captured.out

    return run_command


@pytest.mark.long
def test_deploy_and_destroy_are_idempotent_and_keep_results(client, run_cloud):
    aws = client.aws
    client.write_config()
    assert "spits cloud deploy" in run_cloud(*RUN_ARGUMENTS, "--", "pi", status=2)
    text = run_cloud("deploy", "--config", "fleet.toml")
    deployed = json.loads(run_cloud("deploy", "--config", "fleet.toml", "--json"))
    bucket = deployed.pop("bucket")
    assert f"s3://{bucket}." in text
    assert deployed == {"region": REGION, "lambda": "spits-optimizer", "dry_run": False}
    assert (aws.calls["CreateStack"], aws.calls["UpdateStack"]) == (4, 0)
    run_id = run_cloud(*RUN_ARGUMENTS, "--detach", "--", "pi").strip()
    assert f"spits cloud stop {run_id}" in run_cloud("destroy", status=2)
    assert f'Did you mean "{run_id}"' in run_cloud("status", run_id[:-1], status=2)
    assert "is still running" in run_cloud("fetch", run_id, status=2)
    assert run_cloud("resume", run_id, "--detach") == f"{run_id}\n"
    assert "is still running" in run_cloud("resume", run_id, "--max-cost", "9", status=2)
    assert "is still running" in run_cloud("resume", run_id, "--retries", "9", status=2)
    client.write_config(max_cost=9)
    assert "is still running" in run_cloud("resume", run_id, "--config", "fleet.toml", status=2)
    assert json.loads(run_cloud("stop", run_id, "--json"))["phase"] == "stopped"
    client.write_config(dry_run=True)
    run_cloud("resume", run_id, "--config", "fleet.toml", "--detach")
    assert not aws.list_running_instances()

    assert "Results are kept" in run_cloud("destroy")
    assert json.loads(run_cloud("destroy", "--json")) == {"region": REGION, "bucket": bucket}
    assert AwsAccount(REGION).stacks.list_stack_names() == ["spits-storage"]
    assert run_id in run_cloud("list")
    run_cloud("deploy", "--config", "fleet.toml")
    assert run_id in run_cloud("list")
    for _ in range(2):
        assert json.loads(run_cloud("destroy", "--delete-results", "--json"))["bucket"] is None
    assert not AwsAccount(REGION).stacks.list_stack_names()
    assert not aws.create_client("s3").list_buckets()["Buckets"]


@pytest.mark.long
def test_preflight_reports_errors_before_upload_or_launch(client, run_cloud):
    client.deploy_stacks()
    ncrs_job = ("ncrs", "s3://source/line.sgy", "-o", "out")
    for settings, job, phrase in [
        ({"max_cost": None}, ["pi"], "max_cost is missing"),
        ({"max_cost": 0.05}, ["pi"], "must be at least 0."),
        ({"max_cots": 1}, ["pi"], 'Did you mean "max_cost"'),
        ({"types": ["c55.*"]}, ["pi"], "matches no instance type"),
        ({"head_type": "c6g.xlarge"}, ["pi"], "is arm64"),
        ({"image": "ami-0123456789abcdef0"}, ["pi"], "there is no ami-"),
        ({"s3_read": ["s3://source"]}, ["pi"], "not as deployed"),
        ({"s3_read": ["s3://source/*"]}, ["pi"], "is not like s3://"),
        ({"subnets": ["subnet-123"]}, ["pi"], "there is no subnet-123"),
        ({"env": {"max_time": "1h"}}, ["pi"], "is a setting, and not a variable"),
        ({}, ["exec", "--each", "fleet.toml", "--task-cores", "17", "--", "echo"], "17 vCPUs"),
        ({}, ["exec", "--each", "fleet.toml", "--task-gpus", "1", "--", "echo"], "GPU driver"),
        (
            {},
            ["exec", "--each", "fleet.toml", "-o", "s3://abc", "--", "touch", "{out}"],
            "s3_write",
        ),
        ({"efs": "fs-123"}, ["pi"], "there is no fs-123"),
        ({"requirements": "nowhere.txt"}, ["pi"], "line 5: requirements: there is no file"),
        ({}, ncrs_job, "Add s3_read"),
        ({}, ["pi", "--workers", "3"], "takes no --workers"),
        ({}, [], "Give a job after --"),
    ]:
        client.write_config(**settings)
        assert phrase in run_cloud(*RUN_ARGUMENTS, "--", *job, status=2)
    client.aws.quota = 8
    assert "L-34B43A08" in run_cloud(*RUN_ARGUMENTS, "--", "pi", status=2)
    client.aws.quota = 100
    client.write_config(instances=3, arch="any", types=["c5.4xlarge", "c6g.4xlarge"])
    client.sandbox.write_job("print('as it loads')\nclass Job(SumJob): pass")
    estimate = (
        client.start_job("run", "job.py", "--json", options=["--dry-run"])
        .assert_exit_status()
        .summary
    )
    overhead_usd = 4 * 0.005 + (3 * 30 + 80) * 0.08 / 730
    expected = [0.17 + overhead_usd + 3 * price / 3 for price in (0.544, 0.68)]
    assert estimate["cost_per_hour"] == pytest.approx(expected, abs=1e-4)
    assert not client.aws.calls["RunInstances"]
    assert not [*AwsAccount(REGION).bucket.list_objects("sta")]


@pytest.mark.long
def test_inputs_are_uploaded_once_and_determine_disk_size_and_boot_time(
    client, run_cloud, monkeypatch
):
    client.deploy_stacks(s3_read="s3://source", s3_write="s3://target/out")
    writes = {
        ("s3:PutObject", f"arn:aws:s3:::{key}") for key in ("target/out/a", "target/a", "source/a")
    }
    denied = policies.find_denied_calls("worker", writes, client.get_fleet_parameters())
    assert writes - denied == {("s3:PutObject", "arn:aws:s3:::target/out/a")}
    client.sandbox.write_job("""
        class Reads(SumJob):
            def __init__(self, data: spits.Input): self.data = data
    """)
    for name in ("a", "same as a"):
        client.sandbox.write_file(f"data/{name}", "content")
    for _ in range(2):
        client.start_job("run", "job.py", "--", "data", options=["--detach"]).assert_exit_status()
    assert len([arn for _, arn in client.aws.used["user"] if "/staged/" in (arn or "")]) == 1
    [staged] = AwsAccount(REGION).bucket.list_objects("staged/")
    assert staged.modified_at <= max(
        run.spec.created_at for run in CloudRun.list_recent(AwsAccount(REGION), 2)
    )

    monkeypatch.setattr(
        S3ObjectStore, "list_relative", lambda *_: {"": ObjectInfo("line.sgy", 100 * 2**30, 0)}
    )
    run_id = run_cloud(
        *RUN_ARGUMENTS, "--detach", "--", "ncrs", "s3://source/line.sgy", "-o", "out"
    ).strip()
    registration = find_run(run_id).registration
    assert registration.launch_overrides.disk_gb > 110 and registration.fleet.expected_boot > 1000
    head_request = [fields for action, fields in client.aws.requests if action == "RunInstances"][
        -1
    ]
    assert int(head_request["BlockDeviceMapping.1.Ebs.VolumeSize"]) > 300


@pytest.mark.long
def test_head_launch_tries_each_zone_and_can_be_resumed(client, run_cloud):
    client.deploy_stacks()
    client.aws.inject_error("RunInstances", "InsufficientInstanceCapacity", status=500, times=7)
    assert "head cannot be launched" in run_cloud(*RUN_ARGUMENTS, "--", "pi", status=1)
    [run] = CloudRun.list_recent(AwsAccount(REGION), 1)
    assert "failed" in run_cloud("status", run.id) and client.aws.calls["RunInstances"] == 6
    run_cloud("resume", run.id, "--detach", "--retries", "7")
    assert len(client.aws.list_running_instances()) == 1
    assert find_run(run.id).spec.settings.retries == 7
    client.aws.inject_error("RunInstances", "UnauthorizedOperation", status=403)
    assert "lack the permission ec2:RunInstances" in run_cloud(*RUN_ARGUMENTS, "--", "pi", status=2)


@pytest.mark.long
def test_finished_run_shows_logs_and_report_and_skips_corrupt_outputs(client, run_cloud):
    client.deploy_stacks()
    run_id = run_cloud(*RUN_ARGUMENTS, "--detach", "--", "pi").strip()
    run = find_run(run_id)
    bucket, keys = run.account.bucket, run.spec.keys
    logs = {
        keys.get_log_key("head", "i-1"): "of the head",
        keys.get_log_key("worker", "i-2"): "of a worker",
    }
    for key, text in logs.items():
        bucket.put_object(key, text.encode())
    digest = hashlib.sha256(b"valid").hexdigest()
    outputs = [OutputFile(b"out/%d" % index, 5, 0, digest) for index in range(50)]
    for file in outputs:
        bucket.put_object(
            keys.get_output_key(file), b"modified later" if file is outputs[0] else b"valid"
        )
    status = RunStatus(job="Pi", state="done", text="A table", result={"rows": 3})
    head_status = HeadStatus(run_status=status, is_saved=True, outputs=outputs)
    bucket.put_object(keys.head_status, msgspec.json.encode(head_status))

    assert "\nA table\n" in run_cloud("status", run_id)
    assert json.loads(run_cloud("status", run_id, "--json"))["result"] == {"rows": 3}
    assert keys.get_output_key(outputs[0]) in run_cloud("fetch", run_id, "-o", ".", status=1)
    assert {path.name for path in Path("out").iterdir()} == {*map(str, range(1, 50))}
    bucket.put_object(keys.get_output_key(outputs[0]), b"valid")
    assert json.loads(run_cloud("fetch", run_id, "-o", ".", "--json")) == {"rows": 3}
    bucket.put_object(keys.head_status, msgspec.json.encode(replace(head_status, outputs=[])))
    assert run_cloud("resume", run_id) == "A table\n" and not client.aws.list_running_instances()

    assert re.search(
        r"(?s)the optimizer <==.*The job is done.*of the head\n\n$", run_cloud("logs", run_id)
    )
    assert json.loads(run_cloud("logs", run_id, "--json"))["events"][0]["kind"] == "adopted"
    assert json.loads(run_cloud("logs", run_id, "all", "--json")) == {"events": [], "logs": logs}
    assert (
        run_cloud("logs", run_id, "i-2")
        == f"==> {keys.get_log_key('worker', 'i-2')} <==\nof a worker\n\n"
    )
    assert "has no log of i-3" in run_cloud("logs", run_id, "i-3", status=2)


@pytest.mark.long
def test_stop_waits_for_stale_state_lock_and_logs_errors_once(
    client, run_cloud, monkeypatch, capsys
):
    client.deploy_stacks()
    run_id = run_cloud(*RUN_ARGUMENTS, "--detach", "--", "pi").strip()
    store = find_run(run_id).state_store
    store.acquire_lock("dead", time.time(), 10**6)
    original_acquire_lock, attempt_counter = DynamoStateStore.acquire_lock, count()

    def acquire_expiring_lock(*arguments):
        if next(attempt_counter) == 8:
            store.release_lock("dead")
        return original_acquire_lock(*arguments)

    monkeypatch.setattr(DynamoStateStore, "acquire_lock", acquire_expiring_lock)
    client.aws.inject_error("TerminateInstances", "UnauthorizedOperation", status=403, times=2)
    assert main(["cloud", "stop", run_id]) == 0 and not client.aws.list_running_instances()
    assert capsys.readouterr().err.count("lack the permission ec2:TerminateInstances") == 1


def test_launch_template_change_becomes_default_version(client, monkeypatch):
    client.deploy_stacks()
    monkeypatch.setattr(
        "spits_infra.aws.stacks.read_template",
        lambda name: read_template(name).replace("HopLimit: 1", "HopLimit: 2"),
    )
    client.deploy_stacks()
    [default] = client.aws.ec2.describe_launch_template_versions(
        LaunchTemplateName="spits", Versions=["$Default"]
    )["LaunchTemplateVersions"]
    assert default["LaunchTemplateData"]["MetadataOptions"]["HttpPutResponseHopLimit"] == 2
    assert not client.aws.calls["DeleteStack"]


@pytest.mark.long
def test_redeploy_to_other_vpc_and_run_on_arm_or_custom_image(client, run_cloud):
    subnet = client.aws.ec2.describe_subnets()["Subnets"][0]
    client.deploy_stacks()
    client.deploy_stacks(subnets=[subnet["SubnetId"]], arch="arm64", types=["c6g.4xlarge"])
    run_id = run_cloud(*RUN_ARGUMENTS, "--detach", "--", "pi").strip()
    [head] = client.aws.list_running_instances().values()
    assert head["SubnetId"] == subnet["SubnetId"]
    assert client.get_fleet_parameters()["Vpc"] == subnet["VpcId"]
    [image] = client.aws.ec2.describe_images(ImageIds=[head["ImageId"]])["Images"]
    assert (head["InstanceType"], image["Architecture"]) == ("c6g.xlarge", "arm64")
    assert find_run(run_id).registration.launch_overrides.images["arm64"].id == head["ImageId"]

    source_image = {"SourceImageId": client.aws.image, "SourceRegion": REGION}
    custom_image_id = client.aws.ec2.copy_image(Name="custom", **source_image)["ImageId"]
    client.write_config(subnets=[subnet["SubnetId"]], image=custom_image_id)
    run_id = run_cloud(*RUN_ARGUMENTS, "--detach", "--", "pi").strip()
    assert custom_image_id in [
        instance["ImageId"] for instance in client.aws.list_running_instances().values()
    ]
    assert find_run(run_id).registration.launch_overrides.images["x86_64"].id == custom_image_id


@pytest.mark.long
def test_lambda_deregisters_ended_run_after_delay(client, run_cloud, monkeypatch):
    client.deploy_stacks()
    stopped_id, active_id = (
        run_cloud(*RUN_ARGUMENTS, "--detach", "--", "pi").strip() for _ in range(2)
    )
    run_cloud("stop", stopped_id)
    monkeypatch.setenv("SPITS_REGISTRY", "spits-optimizer")
    assert {entry["run"] for entry in handler({})["runs"]} == {stopped_id, active_id}
    assert len(AwsAccount(REGION).get_registry().read_registrations()) == 2
    monkeypatch.setattr("spits_optimizer.providers.aws.registry._DEREGISTRATION_DELAY_SECONDS", 0)
    handler({})
    assert [*AwsAccount(REGION).get_registry().read_registrations()] == [active_id]


def test_optimizer_only_deployment_defaults_to_dry_run(client, run_cloud, monkeypatch):
    aws, iam = client.aws, client.aws.create_client("iam")
    role = iam.create_role(RoleName="custom", AssumeRolePolicyDocument="{}")["Role"]["Arn"]
    iam.create_instance_profile(InstanceProfileName="custom")
    iam.add_role_to_instance_profile(InstanceProfileName="custom", RoleName="custom")
    data = {"ImageId": aws.image, "IamInstanceProfile": {"Name": "custom"}}
    aws.ec2.create_launch_template(LaunchTemplateName="custom", LaunchTemplateData=data)
    client.write_config(run="queue", launch_template="custom", max_cost=None, max_cost_per_day=40)
    deploy_arguments = ("deploy", "--config", "fleet.toml", "--optimizer-only")
    assert "dry-run" in run_cloud(*deploy_arguments)
    stacks = AwsAccount(REGION).stacks
    assert sorted(stacks.list_stack_names()) == ["spits-optimizer-queue", "spits-storage"]
    assert stacks.find_stack("spits-optimizer-queue").parameters["WorkerRoles"] == role

    monkeypatch.setenv("SPITS_REGISTRY", "spits-optimizer-queue")
    assert handler({})["runs"][0]["events"] and not aws.list_running_instances()
    assert json.loads(run_cloud(*deploy_arguments, "--live", "--json"))["dry_run"] is False
    handler({})
    assert len(aws.list_running_instances()) == 1
    assert "pass --live" in run_cloud(*deploy_arguments, status=2)
    assert "instances = 0" in run_cloud("destroy", *deploy_arguments[1:], status=2)
    Path("fleet.toml").write_text(Path("fleet.toml").read_text().replace("= 1\n", "= 0\n"))
    run_cloud(*deploy_arguments, "--live")
    handler({})
    handler({})
    run_cloud("destroy", *deploy_arguments[1:])
    assert stacks.list_stack_names() == ["spits-storage"] and not aws.list_running_instances()


@pytest.mark.long
def test_missing_credentials_are_reported_without_traceback(sandbox):
    sandbox.write_file("fleet.toml", 'region="us-east-1"\ninstances=1\ntypes=["c5.*"]\nmax_cost=5')
    env = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    sandbox.start_spits("cloud", *RUN_ARGUMENTS, "--", "pi", env=env).assert_usage_error(
        "No AWS credentials"
    )
