"""Looks up EC2's instance types, their prices and the account's spot quota."""

import json
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from itertools import batched
from typing import Any

from spits_optimizer.model import InstanceTypeSpec, SpotPrice
from spits_optimizer.providers.aws.clients import (
    AwsClient,
    build_filters,
    paginate_items,
    suppress_aws_errors,
    translate_aws_errors,
)
from spits_optimizer.providers.aws.instance_types import STANDARD_SPOT_QUOTA_CODE

PRICING_REGION = "us-east-1"
"""A region that has an endpoint of the Price List API, which serves the prices of all regions."""
_MAX_FILTER_VALUES = 200


def describe_instance_types(ec2: AwsClient, patterns: Sequence[str]) -> list[InstanceTypeSpec]:
    descriptions = {}
    with translate_aws_errors("ec2:DescribeInstanceTypes"):
        for batch in batched(patterns, _MAX_FILTER_VALUES, strict=False):
            filters = build_filters({"instance-type": batch})
            for description in paginate_items(
                ec2, "describe_instance_types", "InstanceTypes", Filters=filters, MaxResults=100
            ):
                descriptions[description["InstanceType"]] = description
    return [
        _parse_instance_type(description)
        for name, description in descriptions.items()
        if any(fnmatchcase(name, pattern) for pattern in patterns)
    ]


def get_spot_price_history(
    ec2: AwsClient, instance_types: Collection[str], start_time: float
) -> list[tuple[datetime, SpotPrice]]:
    """Return the Linux price changes, oldest first, from each pool's last before `start_time`."""
    changes: list[Any] = []
    with translate_aws_errors("ec2:DescribeSpotPriceHistory"):
        for batch in batched(sorted(instance_types), _MAX_FILTER_VALUES, strict=False):
            changes += paginate_items(
                ec2,
                "describe_spot_price_history",
                "SpotPriceHistory",
                InstanceTypes=batch,
                ProductDescriptions=["Linux/UNIX", "Linux/UNIX (Amazon VPC)"],
                StartTime=datetime.fromtimestamp(start_time, UTC),
            )
    changes.sort(key=lambda change: change["Timestamp"])
    return [
        (change["Timestamp"], SpotPrice(change["InstanceType"], change["AvailabilityZone"], price))
        for change in changes
        if (price := float(change["SpotPrice"])) > 0
    ]


def get_spot_prices(ec2: AwsClient, instance_types: Collection[str], now: float) -> list[SpotPrice]:
    """Return the current price of each pool of `instance_types`."""
    history = get_spot_price_history(ec2, instance_types, now)
    return list({(price.type, price.zone): price for _, price in history}.values())


def get_on_demand_price(pricing: AwsClient, region: str, instance_type: str) -> float | None:
    """Return the hourly Linux price, or None if `region` does not sell `instance_type`."""
    attributes = {
        "instanceType": instance_type,
        "regionCode": region,
        "operatingSystem": "Linux",
        "tenancy": "Shared",
        "preInstalledSw": "NA",
        "capacitystatus": "Used",
    }
    filters = [
        {"Type": "TERM_MATCH", "Field": name, "Value": value} for name, value in attributes.items()
    ]
    with translate_aws_errors("pricing:GetProducts"):
        products = list(
            paginate_items(
                pricing, "get_products", "PriceList", ServiceCode="AmazonEC2", Filters=filters
            )
        )
    prices = (
        float(dimension["pricePerUnit"].get("USD", 0))
        for product in products
        for term in json.loads(product)["terms"].get("OnDemand", {}).values()
        for dimension in term["priceDimensions"].values()
    )
    return max(prices, default=0) or None  # Capacity Blocks are listed with a price of zero.


def get_spot_vcpu_quota(service_quotas: AwsClient) -> int | None:
    """Return the standard families' spot vCPU limit, or None if the region does not report it."""
    with (
        suppress_aws_errors("NoSuchResourceException"),
        translate_aws_errors("servicequotas:GetServiceQuota"),
    ):
        response = service_quotas.get_service_quota(
            ServiceCode="ec2", QuotaCode=STANDARD_SPOT_QUOTA_CODE
        )
        return int(response["Quota"]["Value"])
    return None


def _parse_instance_type(description: dict[str, Any]) -> InstanceTypeSpec:
    gpus = description.get("GpuInfo", {}).get("Gpus", ())
    return InstanceTypeSpec(
        type=description["InstanceType"],
        vcpus=description["VCpuInfo"]["DefaultVCpus"],
        memory_gib=description["MemoryInfo"]["SizeInMiB"] / 1024,
        arch=max(description["ProcessorInfo"]["SupportedArchitectures"]),  # x86_64, not i386
        gpus=sum(gpu["Count"] for gpu in gpus if gpu["Manufacturer"] == "NVIDIA"),
    )
