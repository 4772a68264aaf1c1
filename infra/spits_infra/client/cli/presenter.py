"""Prints the output of the `spits cloud` commands that submit, follow and download a run."""

import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from spits.bundling.inputs import RUNS_DIRECTORY_NAME
from spits.cli.foreground import warn_about_allowed_failures
from spits.cli.output import print_json, print_result_excerpt, print_summary
from spits.launch.progress import wait_for_run
from spits.units import format_duration
from spits_infra.client.download import ConflictPolicy
from spits_infra.client.monitor import format_status_line
from spits_infra.client.run_handle import CloudRunHandle
from spits_infra.client.runs import CloudRun, RunSnapshot
from spits_infra.client.submit import PreparedAttempt

_log = logging.getLogger("spits")


@dataclass(frozen=True)
class Presenter:
    json: bool
    stream: TextIO
    report_directory: Path | None = None
    """Receives the summary and the fleet's report. The default is spits-runs/RUN_ID."""

    def submit_run(self, attempt: PreparedAttempt, dry_run: bool, detach: bool) -> None:
        _log.info("%s", attempt.cost_estimate)
        if dry_run:
            _log.info("The checks pass. This was a dry run, so nothing was uploaded or launched.")
            if self.json:
                print_json(attempt.cost_estimate.to_json_document(), self.stream)
            return
        run = attempt.submit_attempt()
        _log.info("Started. From any machine: %s", run.format_command("status"))
        if detach:
            self.print_run_id(run)
        else:
            self.wait_and_download(run)

    def print_run_id(self, run: CloudRun) -> None:
        if self.json:
            print_json(run.build_summary(run.get_snapshot()), self.stream)
        else:
            print(run.id, file=self.stream)

    def wait_and_download(self, run: CloudRun) -> None:
        """Follow `run` to its end and download its results. Raise its error if it failed."""
        handle = self._create_handle(run)
        try:
            with handle:
                wait_for_run(handle)
        except KeyboardInterrupt:
            if handle.snapshot and handle.snapshot.is_finished:
                self._print_summary(run, handle.snapshot)
            raise
        self._report_outcome(handle)

    def download_results(
        self,
        run: CloudRun,
        snapshot: RunSnapshot,
        output_directory: Path | None = None,
        conflict_policy: ConflictPolicy = "back up",
    ) -> None:
        """Download the results of a run that has ended. Raise its error if it failed."""
        handle = self._create_handle(run)
        handle.snapshot = snapshot
        handle.download_results(output_directory, conflict_policy)
        self._report_outcome(handle)

    def print_status(self, run: CloudRun, snapshot: RunSnapshot) -> None:
        if self.json:
            print_json(run.build_summary(snapshot), self.stream)
            return
        print(*_iter_status_lines(run, snapshot), sep="\n", file=self.stream)
        print_result_excerpt(snapshot.status, self.stream)
        if snapshot.is_finished:
            next_command = "fetch" if snapshot.status.state == "done" else "resume"
            print("Next:", run.format_command(next_command), file=self.stream)

    def _create_handle(self, run: CloudRun) -> CloudRunHandle:
        report_directory = self.report_directory or Path(RUNS_DIRECTORY_NAME, run.id)
        return CloudRunHandle(run, report_directory, self._write_job_stdout)

    def _write_job_stdout(self, chunk: bytes) -> None:
        buffer = (sys.stderr if self.json else self.stream).buffer
        buffer.write(chunk)
        buffer.flush()

    def _report_outcome(self, handle: CloudRunHandle) -> None:
        assert handle.snapshot
        self._print_summary(handle.run, handle.snapshot)
        if error := handle.get_error():
            raise error
        if handle.get_status().failed:
            failures_path = handle.report_directory / "failed.jsonl"
            warn_about_allowed_failures(failures_path, handle.run.format_command("resume"))

    def _print_summary(self, run: CloudRun, snapshot: RunSnapshot) -> None:
        status = snapshot.status
        _log.info("%s %s: %s", status.job, status.state, format_status_line(run, snapshot))
        if self.json and status.text is None:
            print_json(run.build_summary(snapshot), self.stream)
        else:
            print_summary(status, self.json, self.stream)


def _iter_status_lines(run: CloudRun, snapshot: RunSnapshot) -> Iterator[str]:
    yield f"{run.id} {snapshot.status.state}: {format_status_line(run, snapshot)}"
    for instance in snapshot.running_instances:
        record = snapshot.fleet_state.instances.get(instance.id)
        stage = record.stage if record else "new"
        role = "head" if instance.is_head else stage
        price = f", ${record.price:.3f}/h" if record else ""
        age = format_duration(round(max(0, time.time() - instance.launched_at)))
        yield f"  {instance.id}  {instance.type} in {instance.zone}{price}, {role}, up {age}"
    if not snapshot.is_finished:
        for entry in run.state_store.read_history(1):
            yield from entry.warnings
        if snapshot.fleet_state.failed_boot_count and not snapshot.status.workers:
            yield f"A worker failed to boot.{run.read_log_tail('worker')}"
    if snapshot.status.error:
        yield snapshot.status.error
