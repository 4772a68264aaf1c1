"""The manual's optimizer and simulator commands, against moto."""

import json
import re
from pathlib import Path

import httpx
import pytest

from tests.docs.code_blocks import get_code_block
from tests.processes import wait_until


def test_plan_output_matches_manual(sandbox):
    sandbox.write_file(
        "snapshot.json", get_code_block("docs/concepts/optimizer.md", '{"instances"')
    )
    guarded, weighted = sandbox.run_each_line(
        get_code_block("docs/concepts/optimizer.md", "optimizer plan")
    )
    assert guarded.summary == json.loads(get_code_block("docs/concepts/optimizer.md", '{"swaps"'))
    assert weighted.out.startswith("Replace i-2 by c5.9xlarge in us-east-1b: ")


def test_auto_policy_example_writes_report(sandbox):
    command = get_code_block("docs/concepts/auto-policy.md", "spits sim run")
    assert "Simulated" in sandbox.start_shell(command).assert_exit_status().out
    assert Path("out/report.html").exists()


@pytest.mark.long
def test_service_dry_run_launches_no_instances(aws, sandbox):
    aws.ec2.create_launch_template(
        LaunchTemplateName="my-workers", LaunchTemplateData={"ImageId": aws.image}
    )
    sandbox.write_file(
        "fleet.toml", get_code_block("docs/how-to/own-workers.md", "launch_template")
    )
    service = sandbox.start_shell(get_code_block("docs/how-to/own-workers.md", "optimizer serve"))
    url = wait_until(lambda: re.search(r"http://127.0.0.1:\d+", service.err))[0]
    with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
        assert client.get("/health").json()["ok"] and "survey-7" in client.get("/").text
    assert aws.calls["DescribeSpotPriceHistory"] and not aws.list_running_instances()
    sandbox.kill_all()


@pytest.mark.long
def test_simulator_commands(aws, sandbox):
    block = get_code_block("docs/how-to/simulate-spot-markets.md", "spits sim run")
    run, compare, pareto, _, prices, disk = sandbox.run_each_line(block)
    assert "Simulated" in run.out and "Simulated" in Path("out/report.html").read_text("utf-8")
    assert "over 2 seeds" in compare.out and "auto 1m" in compare.out
    assert "c5.18xlarge" in {point["type"] for point in pareto.summary["points"]}
    assert re.search(r"4 types.* 3 zones", prices.out)
    assert "gp2" in disk.out
