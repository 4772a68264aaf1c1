"""The arguments and options that the commands of `spits cloud` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

if TYPE_CHECKING:
    from spits_infra.aws.account import AwsAccount
    from spits_infra.client.runs import CloudRun

_CONFIG_PARAMETER = Parameter(name="--config", help="The fleet's settings file, in TOML.")

ConfigOption = Annotated[Path, _CONFIG_PARAMETER]
JsonFlag = Annotated[bool, Parameter(help="Print one JSON document.")]
RunIdArgument = Annotated[str, Parameter(name="RUN", help="The run's id.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class RegionOptions:
    region: str | None = None
    """The AWS region. By default that of --config, of ./fleet.toml, or of the AWS profile."""
    config_path: Annotated[Path | None, _CONFIG_PARAMETER] = None

    def find_account(self) -> AwsAccount:
        from spits_infra.aws.account import find_account

        return find_account(self.region, self.config_path)

    def find_run(self, run_id: str) -> CloudRun:
        from spits_infra.client.runs import CloudRun

        return CloudRun.find_by_id(self.find_account(), run_id)


DEFAULT_REGION_OPTIONS = RegionOptions()
