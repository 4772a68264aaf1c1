"""The settings of a fleet on EC2, from fleet.toml or from the Lambda's environment."""

import contextlib
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from spits.decoding import decode, format_suggestion, get_field_types, read_toml
from spits.errors import InvalidSettingError, UnknownKeyError, UsageError
from spits_optimizer.config import FleetConfig, load_prior_speeds
from spits_optimizer.provider import BillingTerms
from spits_optimizer.providers.aws import instance_types

DEFAULT_TABLE_NAME = "spits"

_PUBLIC_ADDRESS_HOURLY_USD = 0.005
_GP3_HOURLY_USD_PER_GB = 0.08 / 730
_USABLE_MEMORY_FRACTION = 0.9
"""The approximate fraction of an instance type's listed memory that is available under Linux."""
_ENVIRONMENT_PREFIX = "SPITS_"
_S3_PREFIX_PATTERN = r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/[^*?$,\x00-\x1f]*)?"


def build_billing_terms(fleet: FleetConfig) -> BillingTerms:
    """Return EC2's terms for instances with a public address and the gp3 disks of `fleet`."""
    extra_head_disk_gb = max(0.0, (fleet.head_disk_gb or 0) - fleet.disk_gb)
    return BillingTerms(
        minimum_billed_seconds=instance_types.MINIMUM_BILLED_SECONDS,
        preemption_notice_seconds=instance_types.PREEMPTION_NOTICE_SECONDS,
        free_interruption_seconds=instance_types.FREE_INTERRUPTION_SECONDS,
        hourly_overhead_usd=_PUBLIC_ADDRESS_HOURLY_USD + fleet.disk_gb * _GP3_HOURLY_USD_PER_GB,
        head_surcharge_usd=extra_head_disk_gb * _GP3_HOURLY_USD_PER_GB,
    )


@dataclass(frozen=True, kw_only=True)
class Ec2FleetConfig(FleetConfig):
    """The settings that all fleets on EC2 have."""

    region: str
    arch: Literal["x86_64", "arm64", "any"] = "x86_64"
    subnets: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.deadline and self.policy != "auto":
            raise InvalidSettingError(
                f"deadline is kept only by the policy auto, and not by {self.policy}.", "deadline"
            )
        validate_region(self.region)

    @property
    def architectures(self) -> tuple[str, ...]:
        return ("x86_64", "arm64") if self.arch == "any" else (self.arch,)

    @property
    def hourly_overhead_usd(self) -> float:
        return build_billing_terms(self).hourly_overhead_usd

    @property
    def head_surcharge_usd(self) -> float:
        return build_billing_terms(self).head_surcharge_usd


@dataclass(frozen=True, kw_only=True)
class AwsFleetConfig(Ec2FleetConfig):
    """The settings of one named run that launches instances from a launch template."""

    run: str
    launch_template: str
    arm_launch_template: str | None = None
    table: str = DEFAULT_TABLE_NAME

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_run_name(self.run)
        if self.arch == "any" and not self.arm_launch_template:
            raise InvalidSettingError('arch = "any" needs arm_launch_template too.', "arch")

    @property
    def launch_templates(self) -> dict[str, str]:
        """The launch template names by CPU architecture."""
        templates = {self.architectures[0]: self.launch_template}
        if self.arm_launch_template:
            templates["arm64"] = self.arm_launch_template
        return templates


def _parse_strings(value: Any) -> tuple[str, ...]:
    strings = value if isinstance(value, list) else [value]
    if not all(isinstance(string, str) and "\0" not in string for string in strings):
        raise UsageError("it must be text, or a list of texts.")
    return tuple(strings)


def _parse_s3_prefixes(value: Any) -> tuple[str, ...]:
    prefixes = _parse_strings(value)
    for prefix in prefixes:
        if not re.fullmatch(_S3_PREFIX_PATTERN, prefix):
            raise UsageError(
                f"{prefix!r} is not like s3://bucket/prefix, without * ? $ or a comma."
            )
    return tuple(prefix.rstrip("/") for prefix in prefixes)


def _parse_environment_table(table: Any) -> dict[str, str]:
    if not isinstance(table, dict):
        raise UsageError('it must be a table, as env = { NAME = "value" }.')
    for name, value in table.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InvalidSettingError(f"{name!r} is not the name of a variable.", name)
        if name in get_field_types(CloudFleetConfig):
            raise UnknownKeyError(f"{name} is a setting, and not a variable.", name)
        if type(value) not in (str, int) or "\0" in str(value):
            raise InvalidSettingError(
                f"the value of {name} must be text in quotes, or a whole number.", name
            )
    return {name: str(value) for name, value in table.items()}


@dataclass(frozen=True, kw_only=True)
class CloudFleetConfig(Ec2FleetConfig):
    """The fleet.toml of `spits cloud run` and `spits estimate`."""

    image: str | None = None
    head_type: str | None = None
    setup: Annotated[tuple[str, ...], _parse_strings] = ()
    env: Annotated[dict[str, str], _parse_environment_table] = field(default_factory=dict)
    requirements: str | None = None
    efs: str | None = None
    s3_read: Annotated[tuple[str, ...], _parse_s3_prefixes] = ()
    s3_write: Annotated[tuple[str, ...], _parse_s3_prefixes] = ()

    def __post_init__(self) -> None:
        if self.max_cost is None and self.max_cost_per_day is None:
            raise UsageError("max_cost is missing: set it to the run's spending limit in USD.")
        super().__post_init__()
        for key, example, pattern in (
            ("image", "ami-0123456789abcdef0", r"ami-[0-9a-f]+"),
            ("efs", "fs-0123456789abcdef0", r"fs-[0-9a-f]+"),
            ("head_type", "c5.xlarge", r"[a-z0-9-]+\.[a-z0-9-]+"),
        ):
            value = getattr(self, key)
            if value is not None and not re.fullmatch(pattern, value):
                raise InvalidSettingError(f'{key}: {value!r} is not like "{example}".', key)
        if self.image and self.arch == "any":
            raise InvalidSettingError(
                'An image has one architecture, so arch cannot be "any".', "arch"
            )

    @property
    def head_instance_type(self) -> str:
        return self.head_type or ("c6g.xlarge" if self.arch == "arm64" else "c5.xlarge")


def validate_region(region: str) -> None:
    if not re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", region):
        raise InvalidSettingError(f'region: {region!r} is not like "us-east-1".', "region")


def validate_run_name(run_name: str) -> None:
    # EC2 treats * and ? in a tag filter as wildcards, which would match other runs' instances.
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", run_name, re.ASCII):
        raise InvalidSettingError(
            f"run: {run_name!r} must be 1 to 64 letters, digits, _ . or -.", "run"
        )


def apply_task_requirements(
    fleet: CloudFleetConfig, cores: int, memory_bytes: int, gpus: int
) -> CloudFleetConfig:
    """Raise the `min_*` settings, to exclude the instance types that are too small for one task."""
    return replace(
        fleet,
        min_vcpus=max(fleet.min_vcpus, cores),
        min_memory_gib=max(fleet.min_memory_gib, memory_bytes / 2**30 / _USABLE_MEMORY_FRACTION),
        min_gpus=max(fleet.min_gpus, gpus),
    )


def read_fleet_config(path: Path) -> AwsFleetConfig:
    return load_prior_speeds(read_toml(AwsFleetConfig, path), path)


def read_cloud_fleet_config(path: Path) -> CloudFleetConfig:
    return load_prior_speeds(read_toml(CloudFleetConfig, path), path)


def parse_fleet_environment(environment: Mapping[str, str]) -> AwsFleetConfig:
    """Read each setting from the variable SPITS_<KEY>.

    Lists are comma-separated, and an empty variable counts as unset.
    """
    field_types = get_field_types(AwsFleetConfig)
    keys = {_ENVIRONMENT_PREFIX + key.upper(): key for key in field_types if key != "prior"}
    table: dict[str, Any] = {}
    if region := environment.get("AWS_REGION"):
        table["region"] = region
    for name, text in environment.items():
        if name.startswith(_ENVIRONMENT_PREFIX) and text.strip():
            if name not in keys:
                raise UsageError(f"Unknown setting {name}.{format_suggestion(name, keys)}")
            table[keys[name]] = _parse_variable(field_types[keys[name]], text.strip())
    try:
        return decode(AwsFleetConfig, table)
    except InvalidSettingError as error:
        key = str(error.key[0])
        message = str(error).replace(key, _ENVIRONMENT_PREFIX + key.upper(), 1)
        raise UsageError(f"The Lambda's environment: {message}") from None


def _parse_variable(field_type: Any, text: str) -> Any:
    """Convert `text` to `field_type`. Invalid text is returned as is, for `decode` to report."""
    origin = typing.get_origin(field_type)
    if origin is tuple:
        return [item.strip() for item in text.split(",") if item.strip()]
    if origin is Annotated:
        return text
    accepted_types = (field_type, *typing.get_args(field_type))
    if bool in accepted_types:
        return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
    for number_type in (int, float):
        if number_type in accepted_types:
            with contextlib.suppress(ValueError):
                return number_type(text)
    return text
