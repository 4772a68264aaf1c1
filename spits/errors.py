"""SPITS's exceptions. The command line prints their messages without a traceback."""


class SpitsError(Exception):
    """The base class. Its message is complete without a traceback."""

    exit_status = 1


class UsageError(SpitsError):
    """An argument, setting or input is invalid. The message names it and gives the remedy."""

    exit_status = 2


class InvalidSettingError(UsageError):
    """Has the path of the invalid key, from which `decoding.add_file_location` finds the line.

    When a parser or `__post_init__` raises it, the path is relative to that value or table.
    """

    def __init__(self, message: str, *key: str | int, toml_advice: str = "") -> None:
        super().__init__(message)
        self.key, self.toml_advice = key, toml_advice


class UnknownKeyError(InvalidSettingError):
    pass


class JobFailed(SpitsError):
    """The job did not finish. The message holds the remote traceback, if there is one."""


class FailureWithOutputError(JobFailed):
    """Raised by `work()` of an ordered job. The last attempt's `output` goes to the Committer."""

    def __init__(self, message: str, output: bytes = b"") -> None:
        super().__init__(message)
        self.output = output


class BudgetSpent(JobFailed):
    """A fleet reached `max_cost` or `max_time`. The run can be resumed."""

    exit_status = 3


class TaskFailed(JobFailed):
    """A task failed on every attempt."""
