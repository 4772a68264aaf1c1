"""`spits cloud deploy` and `destroy`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from spits.errors import UsageError
from spits.report import Report
from spits_infra.client.cli.options import (
    DEFAULT_REGION_OPTIONS,
    ConfigOption,
    JsonFlag,
    RegionOptions,
)


def deploy_infrastructure(
    *,
    config_path: ConfigOption,
    optimizer_only: bool = False,
    apply_changes: Annotated[bool, Parameter(name="--live")] = False,
    json: JsonFlag = False,
) -> None:
    """Deploy SPITS in a region, or update the deployment. It is safe to repeat.

    Parameters
    ----------
    optimizer_only
        Deploy only the Lambda, for your own launch template and workers.
    apply_changes
        Let that Lambda launch and terminate instances. Otherwise it only logs what it would do.
    """
    if apply_changes and not optimizer_only:
        raise UsageError("--live requires --optimizer-only.")
    if optimizer_only:
        _deploy_optimizer(config_path, apply_changes).show(json)
    else:
        _deploy_all_stacks(config_path).show(json)


def destroy_infrastructure(
    *,
    delete_results: bool = False,
    optimizer_only: bool = False,
    json: JsonFlag = False,
    region_options: RegionOptions = DEFAULT_REGION_OPTIONS,
) -> None:
    """Remove SPITS from a region, except for the results of runs. It is safe to repeat.

    Parameters
    ----------
    delete_results
        Also delete the bucket and the table, with every run's results and history.
    optimizer_only
        Remove only the Lambda that `deploy --optimizer-only` created for --config.
    """
    from spits_infra.aws.deployment import build_optimizer_stack_name, destroy_stacks
    from spits_optimizer.providers.aws.config import read_fleet_config

    optimizer_name = None
    if optimizer_only:
        if region_options.config_path is None or delete_results:
            raise UsageError("--optimizer-only requires --config, and excludes --delete-results.")
        fleet = read_fleet_config(region_options.config_path)
        optimizer_name = build_optimizer_stack_name(fleet.run)
    account = region_options.find_account()
    bucket_name = destroy_stacks(account, delete_results, optimizer_name)
    text = f"{optimizer_name or 'SPITS'} is removed from {account.region}."
    if bucket_name and not optimizer_name:
        text += f"\nResults are kept in s3://{bucket_name}, until you pass --delete-results."
    Report(text, {"region": account.region, "bucket": bucket_name}).show(json)


def _deploy_all_stacks(config_path: Path) -> Report:
    from spits_infra.aws.account import OPTIMIZER_STACK, AwsAccount
    from spits_infra.aws.deployment import deploy_stacks
    from spits_optimizer.providers.aws.config import read_cloud_fleet_config

    fleet = read_cloud_fleet_config(config_path)
    account = AwsAccount(fleet.region)
    deploy_stacks(account, fleet)
    bucket_name = account.bucket.name
    return Report(
        f"SPITS is deployed in {fleet.region}. Its bucket is s3://{bucket_name}.",
        {
            "region": fleet.region,
            "bucket": bucket_name,
            "lambda": OPTIMIZER_STACK,
            "dry_run": False,
        },
    )


def _deploy_optimizer(config_path: Path, apply_changes: bool) -> Report:
    from spits_infra.aws.account import AwsAccount
    from spits_infra.aws.deployment import deploy_optimizer_only
    from spits_optimizer.providers.aws.config import read_fleet_config

    fleet = read_fleet_config(config_path)
    dry_run = fleet.dry_run or not apply_changes
    account = AwsAccount(fleet.region)
    name = deploy_optimizer_only(account, replace(fleet, dry_run=dry_run))
    remedy = "remove dry_run from its settings" if fleet.dry_run else "pass --live"
    mode = f"is in dry-run mode, until you {remedy}" if dry_run else "is live"
    return Report(
        f"The Lambda {name} {mode}. Its log is /aws/lambda/{name}.",
        {"region": fleet.region, "bucket": account.bucket.name, "lambda": name, "dry_run": dry_run},
    )
