"""The options shared by all commands that run a job."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from spits.units import parse_duration


@Parameter(name="*", group="Run options")
@dataclasses.dataclass(frozen=True, kw_only=True)
class ResumeOptions:
    workers: int | None = None
    """Concurrent tasks on this machine; one per CPU by default. With 0, only remote Workers run."""
    listen: Annotated[str | None, Parameter(metavar="HOST[:PORT]")] = None
    """Let other machines join, at this address. The Committer takes PORT + 1."""
    retries: int | None = None
    """How many more times to try a task that fails; 2 by default."""
    task_timeout: Annotated[str | None, Parameter(metavar="DURATION")] = None
    """Fail an attempt that takes longer than this, such as 10m; no limit by default."""
    allow_failures: int | None = None
    """Finish the job even if up to this many tasks fail; 0 by default."""
    remote_committer: Annotated[bool | None, Parameter(negative="--local-committer")] = None
    """Wait for `spits committer` to join, instead of starting a local Committer (the default)."""
    engine: Annotated[str | None, Parameter(metavar="URL")] = None
    """Run the tasks on a cluster: dask://HOST:PORT or ray://HOST:PORT."""
    json: bool = False
    """Print one JSON document, and send all other output to standard error."""

    def get_overrides(self) -> dict[str, Any]:
        """Return the options that were given, as RunSettings fields."""
        values = {name: value for name, value in vars(self).items() if value is not None}
        if self.task_timeout is not None:
            values["task_timeout"] = parse_duration(self.task_timeout)
        return {name: value for name, value in values.items() if name not in ("json", "dir")}


@Parameter(name="*", group="Run options")
@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions(ResumeOptions):
    dir: Path | None = None
    """A new run directory, for the results' journal; by default one under spits-runs/."""
