"""Deploys and destroys the CloudFormation stacks of a region."""

import hashlib
import logging
import re
import time

from spits.errors import UsageError
from spits_infra.aws.account import (
    FLEET_STACK,
    NETWORK_STACK,
    OPTIMIZER_STACK,
    STORAGE_STACK,
    AwsAccount,
)
from spits_infra.aws.network import (
    build_fleet_parameters,
    build_zone_parameters,
    find_network,
    satisfies_parameters,
)
from spits_infra.aws.s3 import S3ObjectStore
from spits_lambda.packaging import build_lambda_zip
from spits_optimizer.providers.aws.clients import suppress_aws_errors, translate_aws_errors
from spits_optimizer.providers.aws.config import (
    DEFAULT_TABLE_NAME,
    AwsFleetConfig,
    CloudFleetConfig,
)
from spits_optimizer.providers.aws.instances import Ec2InstanceClient
from spits_optimizer.providers.aws.registry import RunRegistration
from spits_optimizer.providers.aws.template import LaunchTemplate

_log = logging.getLogger("spits")


def deploy_stacks(account: AwsAccount, fleet: CloudFleetConfig) -> None:
    """Create or update the storage, network, fleet and optimizer stacks."""
    network = find_network(account, fleet) if fleet.subnets or fleet.efs else None
    account.stacks.apply_template(STORAGE_STACK, "storage.yaml", {})
    if network is None:
        # Keep the deployed zones: one that the region gained later would shift the address ranges.
        network_stack = account.stacks.find_stack(NETWORK_STACK)
        zones = network_stack.parameters if network_stack else build_zone_parameters(account)
        account.stacks.apply_template(NETWORK_STACK, "network.yaml", zones)
        network = find_network(account, fleet)
    parameters = build_fleet_parameters(account, fleet, network)
    fleet_stack = account.stacks.find_stack(FLEET_STACK)
    if fleet_stack and not satisfies_parameters(parameters, required=fleet_stack.parameters):
        _raise_if_running(
            account, OPTIMIZER_STACK, "These settings revoke access that it may be using."
        )
        _log.warning("Access that these settings do not list is revoked.")
    outputs = account.stacks.apply_template(FLEET_STACK, "fleet.yaml", parameters).outputs
    _set_default_version_to_latest(account, outputs["LaunchTemplate"])
    _deploy_optimizer(
        account, OPTIMIZER_STACK, [outputs["LaunchTemplate"]], [outputs["WorkerRole"]]
    )


def deploy_optimizer_only(account: AwsAccount, fleet: AwsFleetConfig) -> str:
    """Deploy a Lambda for the user's own launch templates, and return its name."""
    if fleet.table != DEFAULT_TABLE_NAME:
        raise UsageError(f'table: a deployed optimizer uses the table "{DEFAULT_TABLE_NAME}".')
    registration = RunRegistration(fleet, time.time())
    registration.create_reconciler().validate_config()
    templates = [
        LaunchTemplate(account.get_client("ec2"), template_name, fleet.subnets)
        for template_name in fleet.launch_templates.values()
    ]
    role_arns = [arn for template in templates for arn in _list_role_arns(account, template)]
    account.stacks.apply_template(STORAGE_STACK, "storage.yaml", {})
    name = build_optimizer_stack_name(fleet.run)
    previous_json = account.get_registry(name).read_registrations().get(fleet.run)
    was_live = previous_json and not RunRegistration.from_json(previous_json).fleet.dry_run
    if fleet.dry_run and was_live:
        _raise_if_running(account, name, "A dry run would not renew the run lease; pass --live.")
    _deploy_optimizer(account, name, [template.id for template in templates], role_arns)
    account.get_registry(name).put_registration(registration)
    return name


def destroy_stacks(
    account: AwsAccount, delete_results: bool, only_optimizer: str | None = None
) -> str | None:
    """Delete the stacks, or just the one named `only_optimizer`.

    Returns the name of the bucket if it remains.
    """
    if only_optimizer:
        optimizer_names = [only_optimizer]
    else:
        stack_names = account.stacks.list_stack_names()
        optimizer_names = [name for name in stack_names if name.startswith(OPTIMIZER_STACK)]
    has_storage = account.stacks.find_stack(STORAGE_STACK) is not None
    if has_storage:
        for name in optimizer_names:
            _raise_if_running(account, name, "Nothing was destroyed.")
    for name in optimizer_names:
        account.stacks.delete_stack(name)
        if has_storage:
            registry = account.get_registry(name)
            for run_id, registration_json in registry.read_registrations().items():
                registry.remove_registration(run_id, registration_json)
    if not only_optimizer:
        account.stacks.delete_stack(FLEET_STACK)
        account.stacks.delete_stack(NETWORK_STACK)
    if not delete_results:
        return account.bucket.name if has_storage else None
    # Unlike find_stack, this also returns a stack whose deletion failed halfway.
    storage_stack = account.stacks.wait_until_stable(STORAGE_STACK)
    if storage_stack and "Bucket" in storage_stack.outputs:
        bucket = S3ObjectStore(account.get_client("s3"), storage_stack.outputs["Bucket"])
        with suppress_aws_errors("NoSuchBucket"):
            bucket.delete_objects(info.key for info in bucket.list_objects(""))
    account.stacks.delete_stack(STORAGE_STACK)
    return None


def build_optimizer_stack_name(run_id: str) -> str:
    """Return the name of a run's dedicated stack and Lambda.

    These names allow fewer characters than run ids, so a digest keeps altered ids distinct.
    """
    slug = re.sub(r"[^A-Za-z0-9]", "-", run_id)[:36]
    suffix = "" if slug == run_id else f"-{hashlib.sha256(run_id.encode()).hexdigest()[:8]}"
    return f"{OPTIMIZER_STACK}-{slug}{suffix}"


def build_lambda_code_key(lambda_zip: bytes) -> str:
    return f"lambda/{hashlib.sha256(lambda_zip).hexdigest()[:16]}.zip"


def _deploy_optimizer(
    account: AwsAccount, name: str, template_ids: list[str], role_arns: list[str]
) -> None:
    _create_spot_service_role(account)
    lambda_zip = build_lambda_zip()
    code_key = build_lambda_code_key(lambda_zip)
    account.bucket.put_object(code_key, lambda_zip)
    template_arns = {
        account.build_arn("ec2", f"launch-template/{template_id}") for template_id in template_ids
    }
    parameters = {
        "Bucket": account.bucket.name,
        "CodeKey": code_key,
        "LaunchTemplates": ",".join(sorted(template_arns)),
        "WorkerRoles": ",".join(sorted(set(role_arns))),
    }
    account.stacks.apply_template(name, "optimizer.yaml", parameters)


def _create_spot_service_role(account: AwsAccount) -> None:
    """Create the role that an account lacks until its first use of spot instances.

    It is in no stack, because deleting that stack would remove it for the whole account.
    """
    with (
        suppress_aws_errors("InvalidInput", "EntityAlreadyExists"),
        translate_aws_errors("iam:CreateServiceLinkedRole"),
    ):
        account.get_client("iam").create_service_linked_role(AWSServiceName="spot.amazonaws.com")


def _set_default_version_to_latest(account: AwsAccount, template_id: str) -> None:
    """CloudFormation adds a template version for each change, but launches use the default."""
    ec2 = account.get_client("ec2")
    with translate_aws_errors("ec2:DescribeLaunchTemplates"):
        response = ec2.describe_launch_templates(LaunchTemplateIds=[template_id])
    [template] = response["LaunchTemplates"]
    latest_version = template["LatestVersionNumber"]
    if latest_version != template["DefaultVersionNumber"]:
        with translate_aws_errors("ec2:ModifyLaunchTemplate"):
            ec2.modify_launch_template(
                LaunchTemplateId=template_id, DefaultVersion=str(latest_version)
            )


def _list_role_arns(account: AwsAccount, template: LaunchTemplate) -> list[str]:
    profile = template.instance_profile
    profile_name = profile.get("Name") or profile.get("Arn", "").rpartition("/")[2]
    if not profile_name:
        raise UsageError(
            "launch_template: it has no instance profile, which workers need to publish metrics."
        )
    with translate_aws_errors("iam:GetInstanceProfile"):
        response = account.get_client("iam").get_instance_profile(InstanceProfileName=profile_name)
    return [role["Arn"] for role in response["InstanceProfile"]["Roles"]]


def _raise_if_running(account: AwsAccount, optimizer_name: str, explanation: str) -> None:
    """Raise UsageError if a live run of this optimizer has a running instance."""
    registrations = account.get_registry(optimizer_name).read_registrations()
    for run_id, registration_json in registrations.items():
        registration = RunRegistration.from_json(registration_json)
        instances = Ec2InstanceClient(account.get_client("ec2"), run_id).list_instances()
        if not registration.fleet.dry_run and any(instance.state == "up" for instance in instances):
            is_cloud_run = registration.launch_overrides is not None
            remedy = f"`spits cloud stop {run_id}`" if is_cloud_run else "instances = 0"
            raise UsageError(
                f"The run {run_id} has instances; terminate them with {remedy}. {explanation}"
            )
