"""Validates a run against the account, and determines its images, disks and user data."""

import math
import shlex
import time
from dataclasses import dataclass, fields, replace
from typing import Literal

from spits.adapters.commands.job import Exec
from spits.decoding import decode
from spits.errors import UsageError
from spits.job import Job
from spits_infra.aws.account import FLEET_STACK, LAUNCH_TEMPLATE_NAME, OPTIMIZER_STACK, AwsAccount
from spits_infra.aws.cost_estimate import CostEstimate, estimate_cost
from spits_infra.aws.deployment import build_lambda_code_key
from spits_infra.aws.network import build_fleet_parameters, find_network, satisfies_parameters
from spits_infra.aws.s3 import S3ObjectStore, split_s3_url
from spits_infra.run_spec import CloudRunSpec, InstanceRole
from spits_lambda.packaging import build_lambda_zip
from spits_optimizer.providers.aws import catalog
from spits_optimizer.providers.aws.clients import AwsError, translate_aws_errors
from spits_optimizer.providers.aws.config import (
    AwsFleetConfig,
    CloudFleetConfig,
    Ec2FleetConfig,
    apply_task_requirements,
)
from spits_optimizer.providers.aws.registry import RunRegistration
from spits_optimizer.providers.aws.template import LaunchOverrides, MachineImage

_DEFAULT_IMAGE_PARAMETER = "/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-{arch}"
_PACKAGES_GB = 12
_JOURNAL_GB = 50
_MAX_DISK_GB = 65_536
_DISK_BYTES_PER_SECOND = 100e6


@dataclass(frozen=True)
class PreflightResult:
    registration: RunRegistration
    head_type: str
    head_launch_arguments: dict[str, object]
    """The head's RunInstances arguments, other than its type and placement."""
    cost_estimate: CostEstimate


def run_preflight(
    account: AwsAccount, run_spec: CloudRunSpec, boot_script: str, wheel_name: str
) -> PreflightResult:
    """Check that the run can start, using read-only calls. Raise UsageError if it cannot."""
    settings = _decode_fleet_settings(run_spec)
    subnet_ids, head_profile_name = _check_deployment(account, settings)
    head_arch = _check_head_type(account, settings)
    images, image_sizes_gb = {}, []
    for arch in settings.architectures:
        images[arch], size_gb = _find_image(account, settings, arch)
        image_sizes_gb.append(size_gb)
    journal_objects = account.bucket.list_objects(run_spec.keys.run_directory_prefix)
    fleet = _build_fleet_config(
        settings,
        run_spec.run_id,
        subnet_ids,
        journal_bytes=sum(info.size_bytes for info in journal_objects),
        input_bytes=_measure_inputs(account, settings, run_spec),
        image_gb=max(image_sizes_gb),
    )

    def build_overrides(role: InstanceRole, disk_gb: float | None) -> LaunchOverrides:
        user_data = _render_boot_script(
            boot_script,
            run=run_spec.run_id,
            attempt=run_spec.attempt,
            role=role,
            python=run_spec.python_version,
            wheel=wheel_name,
            region=fleet.region,
            bucket=account.bucket.name,
        )
        return LaunchOverrides(images, user_data, math.ceil(disk_gb or 0))

    registration = RunRegistration(fleet, time.time(), build_overrides("worker", fleet.disk_gb))
    cost_estimate = estimate_cost(registration, settings.head_instance_type)
    head_arguments = build_overrides("head", fleet.head_disk_gb).build_launch_arguments(head_arch)
    head_arguments["IamInstanceProfile"] = {"Name": head_profile_name}
    return PreflightResult(registration, settings.head_instance_type, head_arguments, cost_estimate)


def check_job_urls(settings: CloudFleetConfig, job: Job) -> None:
    """Check that instances may access the URLs that the job's tasks read and write directly."""
    if isinstance(job, Exec):
        for url in job.urls_read:
            _check_url_access(settings, url, "read")
        for url in job.urls_written:
            _check_url_access(settings, url, "write")


def _decode_fleet_settings(run_spec: CloudRunSpec) -> CloudFleetConfig:
    """Return the fleet's settings, narrowed by the resources that a task requires."""
    settings = decode(CloudFleetConfig, run_spec.fleet_settings, "The fleet's settings")
    if settings.max_cost is None or settings.head is False or not settings.instances:
        raise UsageError("A cloud run needs max_cost, at least one instance, and its head.")
    requirements = run_spec.requirements
    settings = apply_task_requirements(
        settings, requirements.cores, requirements.memory, requirements.min_gpu_count
    )
    if settings.min_gpus and not (settings.image or settings.setup):
        raise UsageError(
            "The default image has no GPU driver. Set `image` to one that has, or install it in "
            "`setup`."
        )
    return settings


def _check_url_access(
    settings: CloudFleetConfig, url: str, access: Literal["read", "write"]
) -> None:
    allowed_urls = settings.s3_write
    if access == "read":
        allowed_urls = (*settings.s3_read, *settings.s3_write)
    if not any(f"{url}/".startswith(f"{allowed_url}/") for allowed_url in allowed_urls):
        raise UsageError(
            f'The instances may not {access} {url}. Add s3_{access} = ["{url}"] to the fleet\'s '
            "settings, and run `spits cloud deploy` again."
        )


def _check_deployment(
    account: AwsAccount, settings: CloudFleetConfig
) -> tuple[tuple[str, ...], str]:
    """Check that the stacks are up to date. Return the subnet ids and the head's profile name."""
    fleet_stack = account.get_deployed_stack(FLEET_STACK)
    optimizer_stack = account.get_deployed_stack(OPTIMIZER_STACK)
    remedy = "Run `spits cloud deploy` with this fleet.toml first."
    if optimizer_stack.parameters["CodeKey"] != build_lambda_code_key(build_lambda_zip()):
        raise UsageError(f"The deployed optimizer is of another version of SPITS. {remedy}")
    network = find_network(account, settings)
    required_parameters = build_fleet_parameters(account, settings, network)
    if not satisfies_parameters(fleet_stack.parameters, required_parameters):
        raise UsageError(f"subnets, efs, s3_read or s3_write are not as deployed. {remedy}")
    return network.subnet_ids, fleet_stack.outputs["HeadProfile"]


def _check_head_type(account: AwsAccount, settings: CloudFleetConfig) -> str:
    """Check that the head's type exists and matches `arch`. Return its architecture."""
    head_type = settings.head_instance_type
    specs = catalog.describe_instance_types(account.get_client("ec2"), [head_type])
    if not specs:
        raise UsageError(f"head_type: {account.region} has no {head_type}.")
    head_arch = specs[0].arch
    if settings.arch not in ("any", head_arch):
        raise UsageError(f'head_type: {head_type} is {head_arch}, and arch is "{settings.arch}".')
    return head_arch


def _find_image(
    account: AwsAccount, settings: CloudFleetConfig, arch: str
) -> tuple[MachineImage, int]:
    """Return the image for `arch`, and the size of its root volume in GB."""
    image_id = settings.image
    if image_id is None:
        with translate_aws_errors("ssm:GetParameter"):
            parameter_name = _DEFAULT_IMAGE_PARAMETER.format(arch=arch)
            response = account.get_client("ssm").get_parameter(Name=parameter_name)
        image_id = response["Parameter"]["Value"]
    try:
        with translate_aws_errors("ec2:DescribeImages"):
            images = account.get_client("ec2").describe_images(ImageIds=[image_id])["Images"]
    except AwsError as error:
        if not error.code.startswith("InvalidAMIID"):
            raise
        images = []
    if not images:
        raise UsageError(
            f"image: there is no {image_id} in {account.region} that this account may use."
        )
    image = images[0]
    if settings.image and image["Architecture"] != arch:
        raise UsageError(f'image: {image_id} is for {image["Architecture"]}, and arch is "{arch}".')
    root_device = image["RootDeviceName"]
    root_sizes_gb = (
        mapping.get("Ebs", {}).get("VolumeSize", 0)
        for mapping in image.get("BlockDeviceMappings", ())
        if mapping["DeviceName"] == root_device
    )
    return MachineImage(image_id, root_device), max(root_sizes_gb, default=8)


def _measure_inputs(account: AwsAccount, settings: CloudFleetConfig, run_spec: CloudRunSpec) -> int:
    """Check that the input URLs are accessible. Return the bytes that each instance downloads."""
    total_bytes = sum(file.size for manifest in run_spec.inputs for file in manifest.files)
    for url in run_spec.input_urls:
        if url.startswith("efs:"):
            if not settings.efs:
                raise UsageError(f"The input {url} needs `efs` in the fleet's settings.")
            continue
        _check_url_access(settings, url, "read")
        bucket_name, key = split_s3_url(url)
        objects = S3ObjectStore(account.get_client("s3"), bucket_name).list_relative(key)
        if not objects:
            raise UsageError(f"There is nothing at {url}.")
        total_bytes += sum(info.size_bytes for info in objects.values())
    return total_bytes


def _build_fleet_config(
    settings: CloudFleetConfig,
    run_id: str,
    subnet_ids: tuple[str, ...],
    *,
    journal_bytes: int,
    input_bytes: int,
    image_gb: int,
) -> AwsFleetConfig:
    """Return the optimizer's configuration, with disks and boot times sized for the data.

    The head gets space for a journal and for outputs that are each as large as the inputs.
    """
    input_gb = input_bytes / 2**30
    min_disk_gb = image_gb + _PACKAGES_GB + 1.1 * input_gb
    disk_gb = math.ceil(max(settings.disk_gb, min_disk_gb))
    head_extra_gb = _JOURNAL_GB + 2 * (input_gb + journal_bytes / 2**30)
    head_disk_gb = settings.head_disk_gb or min(disk_gb + head_extra_gb, _MAX_DISK_GB)
    if max(disk_gb, head_disk_gb) > _MAX_DISK_GB:
        raise UsageError(f"A disk holds at most {_MAX_DISK_GB:,} GB. Keep large inputs on EFS.")
    fleet = AwsFleetConfig(
        **{field.name: getattr(settings, field.name) for field in fields(Ec2FleetConfig)},
        run=run_id,
        launch_template=LAUNCH_TEMPLATE_NAME,
        arm_launch_template=LAUNCH_TEMPLATE_NAME if settings.arch == "any" else None,
    )
    download_seconds = input_bytes / _DISK_BYTES_PER_SECOND
    restore_seconds = journal_bytes / _DISK_BYTES_PER_SECOND
    return replace(
        fleet,
        head=True,
        dry_run=False,
        subnets=subnet_ids,
        disk_gb=disk_gb,
        head_disk_gb=math.ceil(max(head_disk_gb, min_disk_gb)),
        expected_boot=settings.expected_boot + download_seconds,
        boot_timeout=settings.boot_timeout + 4 * (download_seconds + restore_seconds),
    )


def _render_boot_script(script: str, **values: object) -> str:
    """Replace each `=@NAME@` in `script` with the shell-quoted value of `name`."""
    for name, value in values.items():
        script = script.replace(f"=@{name.upper()}@", f"={shlex.quote(str(value))}")
    return script
