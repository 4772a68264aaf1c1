"""The manual's cloud and estimate examples, against the fake region."""

import gzip
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from spits_infra.aws.account import AwsAccount
from spits_infra.client.packages import build_requirements_files
from spits_lambda.handler import handler
from tests.cloud import conftest
from tests.cloud.fake_region import wait_for_exit
from tests.docs.code_blocks import get_code_block
from tests.ncrs.helpers import SMALL_SURVEY, read_sections
from tests.optimizer.aws_mock import REGION

client = conftest.client
FLEET_SETTINGS = get_code_block("docs/getting-started/first-cloud-run.md", "max_cost = 20")


def list_stack_names():
    return sorted(AwsAccount(REGION).stacks.list_stack_names())


def test_inline_script_metadata_lists_packages(tmp_path):
    (script := tmp_path / "job.py").write_text(
        get_code_block("docs/how-to/run-on-aws.md", "# /// script")
    )
    empty_bundle = SimpleNamespace(imports=[], sources=[], job_file=None)
    lists = build_requirements_files(
        empty_bundle, None, has_custom_setup=False, script_path=str(script)
    )
    assert lists["worker.txt"].split() == [b"scikit-learn", b"h5py>=3"]


@pytest.mark.long
def test_cloud_run_downloads_ncrs_sections(client, sandbox, monkeypatch):
    region, boot = client.region, client.region._boot_instance

    def boot_head_and_one_worker(instance):
        """Limit the instance count: each is a real process, and the example requests 15."""
        region.boots_instances = len(region.instances) < 2
        boot(instance)

    monkeypatch.setattr(region, "_boot_instance", boot_head_and_one_worker)
    sandbox.write_file("fleet.toml", FLEET_SETTINGS)
    SMALL_SURVEY.write_segy(Path("line.sgy"))
    deploy, dry_run, run = get_code_block(
        "docs/getting-started/first-cloud-run.md", "spits cloud run"
    ).splitlines()
    sandbox.start_shell(deploy).assert_exit_status()
    dry_run_process = sandbox.start_shell(dry_run, env=client.environment).assert_exit_status()
    assert re.search(r"Cost: \$\d.* an hour", dry_run_process.out + dry_run_process.err)
    assert not region.instances
    region.start_lambda()
    wait_for_exit(sandbox.start_shell(run, env=client.environment))
    assert read_sections(Path("out"))["coherence"].max() > 0.5
    assert [*Path().glob("spits-runs/*/report.html")] and not client.aws.list_running_instances()


@pytest.mark.long
def test_deploy_and_destroy_region(client, sandbox):
    sandbox.write_file("fleet.toml", FLEET_SETTINGS)
    steps = sandbox.run_each_line(get_code_block("docs/how-to/set-up-aws.md", "--delete-results"))
    all_stacks = ["spits-fleet", "spits-network", "spits-optimizer", "spits-storage"]
    assert [list_stack_names() for _ in steps] == [all_stacks, ["spits-storage"], []]


@pytest.mark.long
def test_deploy_and_destroy_optimizer_only(client, sandbox, monkeypatch):
    aws, client.region.boots_instances = client.aws, False
    iam = aws.create_client("iam")
    iam.create_role(RoleName="mine", AssumeRolePolicyDocument="{}")
    iam.create_instance_profile(InstanceProfileName="mine")
    iam.add_role_to_instance_profile(InstanceProfileName="mine", RoleName="mine")
    template_data = {"ImageId": aws.image, "IamInstanceProfile": {"Name": "mine"}}
    aws.ec2.create_launch_template(
        LaunchTemplateName="my-workers", LaunchTemplateData=template_data
    )
    sandbox.write_file(
        "own.toml", settings := get_code_block("docs/how-to/own-workers.md", "launch_template")
    )
    monkeypatch.setenv("AWS_REGION", REGION)
    monkeypatch.setenv("SPITS_REGISTRY", "spits-optimizer-survey-7")
    deploy_dry_run, deploy_live, destroy = get_code_block(
        "docs/how-to/own-workers.md", "--optimizer-only"
    ).splitlines()

    sandbox.start_shell(deploy_dry_run).assert_exit_status()
    assert list_stack_names() == ["spits-optimizer-survey-7", "spits-storage"]
    assert handler({})["runs"][0]["events"] and not aws.list_running_instances()
    sandbox.start_shell(deploy_live).assert_exit_status()
    handler({})
    assert aws.list_running_instances()

    sandbox.write_file("own.toml", settings.replace("instances = 15", "instances = 0"))
    sandbox.start_shell(deploy_live).assert_exit_status()
    handler({})
    handler({})
    sandbox.start_shell(destroy).assert_exit_status()
    assert list_stack_names() == ["spits-storage"] and not aws.list_running_instances()


@pytest.mark.long
def test_estimate_python_exec_and_ncrs_jobs(aws, sandbox):
    sandbox.write_file("fleet.toml", FLEET_SETTINGS)
    sandbox.write_job("class Job(SumJob): size = 5")
    Path("a.gz").write_bytes(gzip.compress(b"a"))
    sandbox.write_file("files.txt", "a.gz\n")
    SMALL_SURVEY.write_segy(Path("line.sgy"))
    estimates = sandbox.run_each_line(
        get_code_block("docs/how-to/estimate-cost.md", "spits estimate")
    )
    for estimate, task_count in zip(estimates, (5, 1, SMALL_SURVEY.midpoint_count), strict=True):
        assert re.search(rf"(?s)Cost: +\$.* of {task_count} tasks? timed.*live", estimate.out)
    assert not Path("out").exists() and not aws.list_running_instances()
