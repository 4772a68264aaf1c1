"""Run many independent tasks on machines that may be preempted, and lose no result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spits.adapters import joblib_hook
from spits.errors import BudgetSpent, JobFailed, SpitsError, TaskFailed, UsageError

if TYPE_CHECKING:
    from spits.adapters.executor import Executor
    from spits.api import map, run
    from spits.cli.job_commands import command
    from spits.job import Job, count
    from spits.paths import Input, Output
    from spits.report import Report
    from spits.task_resources import resources

__version__ = "0.1.0"
__all__ = [
    "BudgetSpent",
    "Executor",
    "Input",
    "Job",
    "JobFailed",
    "Output",
    "Report",
    "SpitsError",
    "TaskFailed",
    "UsageError",
    "command",
    "count",
    "map",
    "resources",
    "run",
]

# Loaded on first use, so that a slot or `spits --help` pays only for what it needs.
_MODULE_BY_NAME = {
    "Executor": "adapters.executor",
    "resources": "task_resources",
    "Input": "paths",
    "Job": "job",
    "Output": "paths",
    "Report": "report",
    "command": "cli.job_commands",
    "count": "job",
    "map": "api",
    "run": "api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'spits' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"spits.{_MODULE_BY_NAME[name]}"), name)
        return value


joblib_hook.install_backend_hook()
