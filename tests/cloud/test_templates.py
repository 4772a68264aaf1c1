"""Properties of the CloudFormation templates that moto does not enforce."""

import json

from spits.bundling.inputs import InputFile
from spits.cli.main import main
from spits_infra.client.submit import _MAX_STAGED_AGE_SECONDS
from spits_infra.run_spec import get_staged_input_key
from spits_lambda.handler import _NOTICES_BY_DETAIL_TYPE
from spits_optimizer.reconcile.reconciler import STATE_LOCK_SECONDS
from tests.cloud import policies


def get_properties(template_name, logical_id):
    return policies.load_template(template_name)["Resources"][logical_id]["Properties"]


def test_templates_allow_no_internet_ingress_and_have_no_idle_cost():
    names = [path.name for path in policies.TEMPLATE_DIRECTORY.glob("*.yaml")]
    resources = [
        resource
        for name in names
        for resource in policies.load_template(name)["Resources"].values()
    ]
    assert not [
        resource for resource in resources if "Nat" in resource["Type"] or "EIP" in resource["Type"]
    ]
    assert "CidrIp" not in json.dumps(resources)
    launch_data = get_properties("fleet.yaml", "LaunchTemplate")["LaunchTemplateData"]
    assert launch_data["MetadataOptions"]["HttpTokens"] == "required"
    assert launch_data["InstanceInitiatedShutdownBehavior"] == "terminate"
    for role in ("head", "worker", "optimizer"):
        assert "*" not in json.dumps(
            [statement["Action"] for statement in policies.list_statements(role)]
        )


def test_bucket_is_private_encrypted_and_expires_only_inputs_and_logs():
    bucket = get_properties("storage.yaml", "Bucket")
    assert list(bucket["PublicAccessBlockConfiguration"].values()) == [True] * 4
    assert "AES256" in json.dumps(bucket["BucketEncryption"])
    rules = bucket["LifecycleConfiguration"]["Rules"]
    expiration_days = {
        rule["Prefix"]: rule["ExpirationInDays"] for rule in rules if "ExpirationInDays" in rule
    }
    input_prefix = get_staged_input_key(InputFile(b"", 0, 0, digest=""))
    assert (
        expiration_days.keys() == {input_prefix, "logs/"}
        and expiration_days[input_prefix] * 86400 == 2 * _MAX_STAGED_AGE_SECONDS
    )


def test_lambda_triggers_and_timeout_below_state_lock_ttl():
    schedule_rule, notice_rule = (
        get_properties("optimizer.yaml", rule) for rule in ("EveryMinute", "Notices")
    )
    assert schedule_rule["ScheduleExpression"] == "rate(1 minute)"
    assert notice_rule["EventPattern"] == {
        "source": ["aws.ec2"],
        "detail-type": list(_NOTICES_BY_DETAIL_TYPE),
    }
    for name, rule in (("EveryMinute", schedule_rule), ("Notices", notice_rule)):
        assert [target["Arn"] for target in rule["Targets"]] == [
            {"Fn::GetAtt": ["Function", "Arn"]}
        ]
        source_arn = get_properties("optimizer.yaml", f"{name}MayCall")["SourceArn"]
        assert source_arn == {"Fn::GetAtt": [name, "Arn"]}
    assert get_properties("optimizer.yaml", "Function")["Timeout"] < STATE_LOCK_SECONDS


def test_lambda_zip_command_reports_deployed_handler(tmp_path, capsys):
    zip_path = tmp_path / "code.zip"
    assert main(["lambda-zip", "-o", str(zip_path), "--json"]) == 0
    handler = get_properties("optimizer.yaml", "Function")["Handler"]
    expected = {"output": str(zip_path), "bytes": zip_path.stat().st_size, "handler": handler}
    assert json.loads(capsys.readouterr().out) == expected
