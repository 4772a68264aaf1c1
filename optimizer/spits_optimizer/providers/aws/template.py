"""Builds the RunInstances arguments that select a launch template, a subnet and an image."""

from dataclasses import dataclass
from typing import Any

from spits_optimizer.provider import ConfigurationError
from spits_optimizer.providers.aws.clients import (
    AwsClient,
    AwsError,
    build_filters,
    paginate_items,
    translate_aws_errors,
)


@dataclass(frozen=True)
class MachineImage:
    id: str
    root_device: str


@dataclass(frozen=True)
class LaunchOverrides:
    """The values with which one run overrides a launch template that many runs share."""

    images: dict[str, MachineImage]
    """By CPU architecture."""
    user_data: str
    disk_gb: int

    def build_launch_arguments(self, architecture: str) -> dict[str, Any]:
        image = self.images[architecture]
        volume = {
            "VolumeSize": self.disk_gb,
            "VolumeType": "gp3",
            "Encrypted": True,
            "KmsKeyId": "alias/aws/ebs",  # A customer-managed default key would need permissions.
            "DeleteOnTermination": True,
        }
        return {
            "ImageId": image.id,
            "UserData": self.user_data,
            "BlockDeviceMappings": [{"DeviceName": image.root_device, "Ebs": volume}],
        }


class LaunchTemplate:
    """The default version of the launch template with this name or id, and the subnets to use."""

    def __init__(self, ec2: AwsClient, name: str, subnet_ids: tuple[str, ...]) -> None:
        self._reference = {
            "LaunchTemplateId" if name.startswith("lt-") else "LaunchTemplateName": name
        }
        version = self._describe_default_version(ec2, name)
        self.id: str = version["LaunchTemplateId"]
        template_data = version["LaunchTemplateData"]
        if template_data.get("DisableApiTermination"):
            raise ConfigurationError(
                f"launch_template: {name} turns on termination protection, so its instances could "
                "not be terminated."
            )
        self.instance_profile: dict[str, str] = template_data.get("IamInstanceProfile", {})
        self._interfaces: list[dict[str, Any]] = template_data.get("NetworkInterfaces") or []
        template_subnet_ids = tuple(
            interface["SubnetId"] for interface in self._interfaces if interface.get("SubnetId")
        )
        self.subnets = _select_subnets(ec2, subnet_ids or template_subnet_ids[:1])
        """The subnet id by zone."""

    def build_launch_arguments(self, zone: str) -> dict[str, Any]:
        arguments: dict[str, Any] = {"LaunchTemplate": self._reference | {"Version": "$Default"}}
        subnet = {"SubnetId": self.subnets[zone]}
        if not self._interfaces:
            return arguments | subnet
        # RunInstances rejects a top-level subnet in combination with a network interface.
        interfaces = [{"DeviceIndex": 0} | interface | subnet for interface in self._interfaces]
        return arguments | {"NetworkInterfaces": interfaces}

    def _describe_default_version(self, ec2: AwsClient, name: str) -> dict[str, Any]:
        try:
            with translate_aws_errors("ec2:DescribeLaunchTemplateVersions"):
                response = ec2.describe_launch_template_versions(
                    **self._reference, Versions=["$Default"]
                )
        except AwsError as error:
            if error.code.startswith("InvalidLaunchTemplate"):
                raise ConfigurationError(
                    f"launch_template: there is no {name} in this region."
                ) from None
            raise
        return dict(response["LaunchTemplateVersions"][0])


def find_subnets(
    ec2: AwsClient, subnet_ids: tuple[str, ...], default_filters: dict[str, list[str]]
) -> list[Any]:
    """Describe `subnet_ids`, which must all exist, or if empty the matches of `default_filters`."""
    filters = build_filters({"subnet-id": subnet_ids} if subnet_ids else default_filters)
    with translate_aws_errors("ec2:DescribeSubnets"):
        subnets = list(paginate_items(ec2, "describe_subnets", "Subnets", Filters=filters))
    if missing_ids := set(subnet_ids) - {subnet["SubnetId"] for subnet in subnets}:
        raise ConfigurationError(f"subnets: there is no {min(missing_ids)} in this region.")
    return subnets


def _select_subnets(ec2: AwsClient, subnet_ids: tuple[str, ...]) -> dict[str, str]:
    """Return one subnet id for each zone, from `subnet_ids` or else from the default VPC."""
    subnets = find_subnets(ec2, subnet_ids, {"default-for-az": ["true"]})
    if not subnets:
        raise ConfigurationError(
            "subnets: this region has no default VPC, so list a subnet per zone."
        )
    # The choice must be deterministic, or a repeated launch would not be the same request.
    subnets.sort(key=lambda subnet: subnet["SubnetId"], reverse=True)
    return {subnet["AvailabilityZone"]: subnet["SubnetId"] for subnet in subnets}
