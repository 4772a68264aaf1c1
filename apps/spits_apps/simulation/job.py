"""The base class of the simulators' SPITS jobs."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import spits
from spits.errors import JobFailed, UsageError
from spits.units import format_count
from spits_apps.simulation.output_directory import OutputFiles, write_output_directory


class SimulationJob[Aggregate](spits.Job):
    """A job that simulates every task, aggregates the results and reports the aggregate.

    A `UsageError` that a simulation raises ends the run at once, with no retries.
    """

    ordered = True
    speculate = True
    command: ClassVar[str]
    """The name of the CLI command, which is also the stem of the JSON file."""
    output: spits.Output | None
    """The output directory."""

    @abstractmethod
    def tasks(self) -> Sequence[Any]: ...

    @abstractmethod
    def simulate_task(self, task: Any) -> Any:
        """Return the result of `task`.

        Later versions must be able to read it from the journal, so it cannot hold a Polars frame.
        """

    @abstractmethod
    def aggregate_results(self) -> Aggregate:
        """Combine `self.results`, which maps every task to its result."""

    @abstractmethod
    def build_report(self, aggregate: Aggregate, /) -> spits.Report: ...

    def build_output_files(self, aggregate: Aggregate, /) -> OutputFiles:
        """Return the tables and charts. Only called if `output` is set, as charts are slow."""
        return {}

    def work(self, task: Any) -> Any:
        try:
            return self.simulate_task(task)
        except UsageError as error:
            return error

    def begin(self) -> None:
        if self.output:
            self.output.make_folder()
        self.results: dict[Any, Any] = {}

    def commit(self, task: Any, result: Any) -> None:
        if isinstance(result, UsageError):
            raise result
        self.results[task] = result

    def finish(self) -> spits.Report:
        failed_count = len(self.tasks()) - len(self.results)
        if failed_count:
            raise JobFailed(
                f"{format_count(failed_count, 'task')} failed, and means over the rest would be "
                "biased, so --allow-failures does not apply. Fix the cause, and resume."
            )
        aggregate = self.aggregate_results()
        report = self.build_report(aggregate)
        if self.output:
            files = self.build_output_files(aggregate)
            write_output_directory(self.output, self.command, report.document, files)
        return report
