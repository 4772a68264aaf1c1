import json
import os
import re
from pathlib import Path

import httpx
import pytest

from spits import UsageError
from spits_optimizer.providers.aws.config import read_fleet_config
from spits_optimizer.snapshot_json import parse_snapshot
from tests.docs.code_blocks import get_code_block
from tests.optimizer.test_stored_documents import INSTANCE_KEYS, TYPE_SAMPLE_KEYS
from tests.processes import wait_until

SNAPSHOT = get_code_block("docs/concepts/optimizer.md", '{"instances"')
PLAN = get_code_block("docs/concepts/optimizer.md", '{"swaps"')
FLEET_TOML = """\
run = "ours"
region = "us-east-1"
launch_template = "workers"
instances = 2
types = ["c5.4xlarge", "m5.4xlarge"]
max_cost_per_day = 100
policy = "batch"
interval = "1s"
"""


def test_plan_matches_documented_output_as_json_and_text(sandbox):
    Path("s.json").write_text(SNAPSHOT, encoding="utf-8-sig", newline="\r\n")
    command = ["optimizer", "plan", "s.json", "--policy"]
    assert sandbox.start_spits(
        *command, "guarded", "--json"
    ).assert_exit_status().summary == json.loads(PLAN)
    options = ["--batch", "100%", "--weight-cost", 0, "--weight-speed", 1]
    text = sandbox.start_spits(*command, "weighted", *options).assert_exit_status().out
    assert text.startswith("Replace i-2 by c5.9xlarge in us-east-1b: ")
    assert sandbox.start_spits(*command, "none", "--json").assert_exit_status().summary == {
        "swaps": []
    }


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("missing.json", "missing.json: No such file"),
        ("s.json --policy best", "guarded"),
        ("s.json --batch 50", "0.5, 50% or grow"),
        ("s.json --weight-cost 0 --weight-speed 0", "not both zero"),
        ("s.json --weight-speed nan", "weight_speed"),
    ],
)
def test_plan_rejects_invalid_option(sandbox, arguments, phrase):
    sandbox.write_file("s.json", SNAPSHOT)
    sandbox.start_spits("optimizer", "plan", *arguments.split()).assert_usage_error(phrase)


@pytest.mark.parametrize(
    ("original", "replacement", "phrase"),
    [
        (
            '"rate_mean": 1.4e9',
            '"rate_maen": 1.4e9',
            r'"rate_maen" in instances\[1\]. Did you mean "rate_mean"',
        ),
        ('"price": 0.83', '"price": 0', "must be above zero"),
        ('"price": 0.83', '"price": "cheap"', r"instances\[1\].price must be a number"),
        ('"price": 0.83', '"price": 0.83, "price": 1', "occurs twice"),
        ("1.4e9", "NaN", "must be a number"),
        ("1.4e9", "-1", "zero or more"),
        ('"i-2"', '"i-1"', "'i-1' is listed twice"),
        ('"us-east-1b"', '"us-east-1a"', "two prices"),
        ('"id": "i-2", ', "", '"id" is missing'),
        ("]}", '], "vacancies": "2"}', "vacancies must be a whole number"),
        ("]}", '], "vacancy": 2}', 'Did you mean "vacancies"'),
        ("]}", '], "missing_instance_count": 2}', 'unknown key "missing_instance_count"'),
        ("]}", "]", "not a JSON snapshot"),
        ("]}", "]}" + " " * 2**24, "at most"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_snapshot_error_names_value(original, replacement, phrase):
    with pytest.raises(UsageError, match=f"s.json.*{phrase}"):
        parse_snapshot(SNAPSHOT.replace(original, replacement).encode(), "s.json")


@pytest.mark.parametrize(
    ("original", "replacement", "phrase"),
    [
        ("max_cost_per_day", "max_cots", 'unknown key "max_cots". Did you mean "max_cost"'),
        ("max_cost_per_day = 100", "", "max_cost is missing"),
        ("= 100", "= -1", "more than zero"),
        ("= 100", "= nan", "must be a number"),
        ("instances = 2", "instances = 2.5", "whole number"),
        ("instances = 2", "instances = true", "whole number"),
        ("instances = 2", "instances = 50000", "from 0 to 2,000"),
        ('"1s"', "60", "interval: .* with a unit"),
        ('"us-east-1"', '"us-east-1a"', "region"),
        ('["c5.4xlarge", "m5.4xlarge"]', '"c5.*"', "must be a list"),
        ("interval", 'initial = ["r5.large"]\ninterval', "initial"),
        ('"batch"', '"best"', "one of auto, none"),
        ('"ours"', "ours", "not TOML"),
    ],
)
def test_invalid_settings_error_names_key(tmp_path, original, replacement, phrase):
    (tmp_path / "fleet.toml").write_text(FLEET_TOML.replace(original, replacement))
    with pytest.raises(UsageError, match=f"fleet.toml.*{phrase}"):
        read_fleet_config(tmp_path / "fleet.toml")


def test_documented_settings_load_with_bom_and_crlf(tmp_path):
    text = get_code_block("docs/how-to/own-workers.md", "launch_template")
    (tmp_path / "clean.toml").write_text(text)
    (tmp_path / "windows.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_fleet_config(tmp_path / "windows.toml") == read_fleet_config(
        tmp_path / "clean.toml"
    )


@pytest.mark.long
def test_serve_exits_on_missing_credentials_or_template(aws, sandbox):
    sandbox.write_file("fleet.toml", FLEET_TOML.replace('"workers"', '"nope"'))
    command = ["optimizer", "serve", "--config", "fleet.toml", "--port", 0]
    env = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    sandbox.start_spits(*command, env=env).assert_usage_error("No AWS credentials")
    sandbox.start_spits(*command).assert_usage_error("launch_template: there is no nope")


@pytest.mark.long
def test_service_reconciles_and_requires_token_for_changes(aws, sandbox):
    sandbox.write_file("fleet.toml", FLEET_TOML)
    service = sandbox.start_spits("optimizer", "serve", "--config", "fleet.toml", "--port", 0)
    url = wait_until(lambda: re.search(r"http://127.0.0.1:\d+", service.err))[0]
    authorization = {"Authorization": "Bearer " + re.search(r"/resume is (\S+)", service.err)[1]}
    with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
        assert client.get("/health").json()["ok"]
        fleet = client.get("/fleet").json()
        listed_ids = {instance["id"] for instance in fleet["instances"]}
        assert listed_ids == set(aws.list_running_instances())
        assert fleet["instances"][0].keys() == INSTANCE_KEYS
        assert fleet["types"][0].keys() == TYPE_SAMPLE_KEYS
        assert [event["kind"] for event in client.get("/decisions").json()].count("launched") == 2
        wait_until(lambda: client.get("/cost").json()["cost"] > 0)
        assert 'spits_instances{type="c5.4xlarge"} 1.0' in client.get("/metrics").text
        assert "swagger" in client.get("/docs").text
        assert "/pause" in client.get("/openapi.json").json()["paths"]
        assert client.post("/plan?policy=guarded", content=SNAPSHOT).json() == json.loads(PLAN)
        rejected = client.post("/plan", content="{}")
        assert rejected.status_code == 422
        assert '"instances" is missing' in rejected.json()["detail"]
        assert client.get("/fleet", headers={"Host": "elsewhere.example"}).status_code == 400

        for headers in ({}, {"Authorization": "Bearer invalid"}):
            assert client.post("/pause", headers=headers).status_code == 401
        assert not client.get("/fleet").json()["paused"]
        assert client.post("/pause", headers=authorization).json() == {"paused": True}
        aws.ec2.terminate_instances(InstanceIds=[min(aws.list_running_instances())])
        wait_until(lambda: len(client.get("/fleet").json()["instances"]) == 1)
        assert len(aws.list_running_instances()) == 1
        client.post("/resume", headers=authorization).raise_for_status()
        wait_until(lambda: len(aws.list_running_instances()) == 2)

        aws.inject_error("DescribeInstances", "UnauthorizedOperation")
        wait_until(lambda: client.get("/health").status_code == 503)
        assert "ec2:DescribeInstances" in client.get("/health").json()["error"]
        aws.overrides.clear()
        wait_until(lambda: client.get("/health").status_code == 200)
    service.terminate()
    assert "still running" in service.assert_exit_status(130).err
