"""The parameters of the network and fleet stacks: subnets, EFS access and S3 access."""

from collections.abc import Iterable
from dataclasses import dataclass

from spits.errors import UsageError
from spits_infra.aws.account import NETWORK_STACK, AwsAccount
from spits_infra.aws.s3 import split_s3_url
from spits_optimizer.providers.aws.clients import (
    AwsError,
    build_filters,
    paginate_items,
    translate_aws_errors,
)
from spits_optimizer.providers.aws.config import CloudFleetConfig
from spits_optimizer.providers.aws.template import find_subnets

_S3_ACCESS_PARAMETERS = ("DataBuckets", "DataToRead", "DataToWrite")
_ZONE_PARAMETER_COUNT = 6


@dataclass(frozen=True)
class FleetNetwork:
    vpc_id: str
    subnet_ids: tuple[str, ...]
    efs_security_group_id: str = ""


def find_network(account: AwsAccount, fleet: CloudFleetConfig) -> FleetNetwork:
    """Return the network of the `subnets` setting, of `efs`, or of the network stack, in order."""
    mount_targets, security_group_id = [], ""
    if fleet.efs:
        mount_targets = _list_mount_targets(account, fleet.efs)
        security_group_id = _find_common_security_group(account, fleet.efs, mount_targets)
    subnet_ids = fleet.subnets or tuple(target["SubnetId"] for target in mount_targets)
    filters = {}
    if not subnet_ids:
        filters["vpc-id"] = [account.get_deployed_stack(NETWORK_STACK).outputs["Vpc"]]
    subnets = find_subnets(account.get_client("ec2"), subnet_ids, filters)
    if len({resource["VpcId"] for resource in (*subnets, *mount_targets)}) != 1:
        raise UsageError("subnets: they must all be in one VPC, as must `efs`.")
    efs_zones = {target["AvailabilityZoneName"] for target in mount_targets}
    for subnet in subnets:
        if mount_targets and subnet["AvailabilityZone"] not in efs_zones:
            raise UsageError(f"efs: it has no mount target in the zone of {subnet['SubnetId']}.")
    return FleetNetwork(
        vpc_id=subnets[0]["VpcId"],
        subnet_ids=tuple(sorted({subnet["SubnetId"] for subnet in subnets})),
        efs_security_group_id=security_group_id,
    )


def build_zone_parameters(account: AwsAccount) -> dict[str, str]:
    """Return the parameters of network.yaml. Those beyond the region's zones are empty."""
    filters = build_filters({"zone-type": ["availability-zone"], "state": ["available"]})
    with translate_aws_errors("ec2:DescribeAvailabilityZones"):
        response = account.get_client("ec2").describe_availability_zones(Filters=filters)
    zone_names = sorted(zone["ZoneName"] for zone in response["AvailabilityZones"])
    zone_names += [""] * _ZONE_PARAMETER_COUNT
    return {f"Zone{index + 1}": zone_names[index] for index in range(_ZONE_PARAMETER_COUNT)}


def build_fleet_parameters(
    account: AwsAccount, fleet: CloudFleetConfig, network: FleetNetwork
) -> dict[str, str]:
    """Return the parameters of fleet.yaml."""

    def join_arns(resources: Iterable[str]) -> str:
        return ",".join(sorted({account.build_arn("s3", resource) for resource in resources}))

    def join_object_arns(urls: Iterable[str]) -> str:
        """A URL with a key can name a directory or one object, so both are allowed."""
        paths = [url.removeprefix("s3://") for url in urls]
        directory_patterns = [f"{path}/*" for path in paths]
        return join_arns(directory_patterns + [path for path in paths if "/" in path])

    readable_urls = (*fleet.s3_read, *fleet.s3_write)
    return {
        "Vpc": network.vpc_id,
        "Bucket": account.bucket.name,
        "EfsSecurityGroup": network.efs_security_group_id,
        "DataBuckets": join_arns(split_s3_url(url)[0] for url in readable_urls),
        "DataToRead": join_object_arns(readable_urls),
        "DataToWrite": join_object_arns(fleet.s3_write),
    }


def satisfies_parameters(available: dict[str, str], required: dict[str, str]) -> bool:
    """Return True if the `available` fleet parameters grant all the access of `required`."""
    return (
        available["Vpc"] == required["Vpc"]
        and required["EfsSecurityGroup"] in ("", available["EfsSecurityGroup"])
        and all(
            set(required[name].split(",")) <= {"", *available[name].split(",")}
            for name in _S3_ACCESS_PARAMETERS
        )
    )


def _list_mount_targets(account: AwsAccount, efs_id: str) -> list[dict[str, str]]:
    client = account.get_client("efs")
    try:
        with translate_aws_errors("elasticfilesystem:DescribeMountTargets"):
            return list(
                paginate_items(
                    client, "describe_mount_targets", "MountTargets", FileSystemId=efs_id
                )
            )
    except AwsError as error:
        if error.code == "FileSystemNotFound":
            raise UsageError(f"efs: there is no {efs_id} in {account.region}.") from None
        raise


def _find_common_security_group(
    account: AwsAccount, efs_id: str, mount_targets: list[dict[str, str]]
) -> str:
    client, groups_by_target = account.get_client("efs"), []
    with translate_aws_errors("elasticfilesystem:DescribeMountTargetSecurityGroups"):
        for target in mount_targets:
            response = client.describe_mount_target_security_groups(
                MountTargetId=target["MountTargetId"]
            )
            groups_by_target.append(set[str](response["SecurityGroups"]))
    common_groups = set.intersection(*groups_by_target) if groups_by_target else set()
    if not common_groups:
        raise UsageError(f"efs: {efs_id} needs mount targets, with a security group in common.")
    return min(common_groups)
