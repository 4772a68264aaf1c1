"""Evaluates a role's AWS calls against its IAM policies, from the templates and the manual."""

import json
import re
from fnmatch import fnmatchcase

from cfnlint.decode import cfn_yaml

from tests.docs.code_blocks import ROOT, get_code_block

TEMPLATE_DIRECTORY = ROOT / "infra/spits_infra/aws/templates"

_ROLE_LOGICAL_IDS = {"head": "HeadRole", "worker": "WorkerRole", "optimizer": "Role"}
_REQUIRED_ACTIONS = {
    "dynamodb:TransactWriteItems": ("dynamodb:PutItem", "dynamodb:UpdateItem"),
    "ec2:RunInstances": ("ec2:RunInstances", "ec2:CreateTags", "iam:PassRole"),
    "elasticfilesystem:DescribeMountTargetSecurityGroups": (
        "elasticfilesystem:DescribeMountTargetSecurityGroups",
        "ec2:DescribeNetworkInterfaceAttribute",
    ),
}
"""The permissions of each call that needs others than the action of its own name."""


def load_template(name):
    return cfn_yaml.load(TEMPLATE_DIRECTORY / name)


def list_statements(role):
    if role == "user":
        return json.loads(get_code_block("docs/how-to/set-up-aws.md", "Statement"))["Statement"]
    logical_id = _ROLE_LOGICAL_IDS[role]
    template_name = "optimizer.yaml" if role == "optimizer" else "fleet.yaml"
    resources = load_template(template_name)["Resources"]
    policies = list(resources[logical_id]["Properties"]["Policies"])
    for resource in resources.values():
        attached_roles = resource["Properties"].get("Roles", ())
        if resource["Type"] == "AWS::IAM::Policy" and {"Ref": logical_id} in attached_roles:
            policies.append(resource["Properties"])
    return [statement for policy in policies for statement in policy["PolicyDocument"]["Statement"]]


def find_denied_calls(role, calls, parameters):
    """Return the `calls`, pairs of an action and an S3 ARN or None, that no statement allows."""
    rules = [
        (action_pattern, arn_pattern)
        for statement in list_statements(role)
        for action_pattern in _ensure_list(statement["Action"])
        for resource in _ensure_list(statement["Resource"])
        for arn_pattern in _resolve_resource(resource, parameters | {"AWS::Partition": "aws"})
    ]

    def is_allowed(action, arn):
        return any(
            fnmatchcase(action, action_pattern) and fnmatchcase(arn or arn_pattern, arn_pattern)
            for action_pattern, arn_pattern in rules
        )

    return {
        (action, arn)
        for called_action, arn in calls
        for action in _REQUIRED_ACTIONS.get(called_action, [called_action])
        if not is_allowed(action, arn)
    }


def _ensure_list(value):
    return value if isinstance(value, list) else [value]


def _resolve_resource(resource, parameters):
    if isinstance(resource, str):
        return [resource]
    if "Fn::Split" in resource:
        return parameters.get(resource["Fn::Split"][1]["Ref"], "").split(",")
    text = resource.get("Fn::Sub", "")
    return [re.sub(r"\$\{(.*?)\}", lambda match: parameters.get(match[1], ""), text)]
