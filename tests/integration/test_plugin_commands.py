"""Reports, and the commands that another package adds with `spits.command`."""

import json
import os
from pathlib import Path

import pytest

from spits.cli.app import parse_job_command
from spits.errors import UsageError

PLUGIN_SOURCE = '''
from __future__ import annotations
from pathlib import Path

import spits
from cyclopts import App

class Squares(spits.Job):
    def __init__(self, count): self.count = count
    def tasks(self): return range(self.count)
    def work(self, task):
        assert task != 2 or not Path("broken").exists()
        return task**2
    def begin(self): self.total = 0
    def commit(self, task, result): self.total += result
    def finish(self):
        return spits.Report(f"The total is {self.total}.", {"total": self.total}, ["From zero."])

app = App(name="sums")

@app.command
@spits.command
def squares(*, count: int = 4, unused: Path | None = None):
    """Sum the squares."""
    if count < 0: raise spits.UsageError("--count must not be negative.")
    return Squares(count) if count else spits.Report("0 ± 0", {"total": {0}}, "There are none.")
'''


@pytest.fixture
def start_command(sandbox, monkeypatch):
    """Install the "sums" plugin, and return a function that starts a `spits` command line."""
    sandbox.write_file("site/sums.py", PLUGIN_SOURCE)
    sandbox.write_file("site/sums-1.dist-info/METADATA", "Name: sums\nVersion: 1\n")
    sandbox.write_file(
        "site/sums-1.dist-info/entry_points.txt", "[spits.commands]\nsums = sums:app\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"))
    monkeypatch.syspath_prepend(os.path.abspath("site"))
    return lambda arguments: sandbox.start_spits(*arguments.split())


@pytest.mark.long
def test_report_is_printed_by_resume_and_status(start_command):
    Path("broken").touch()
    failed = start_command("sums squares --dir run --retries 0 --json").assert_exit_status(1)
    assert (failed.summary["state"], failed.summary["text"]) == ("failed", None)
    Path("broken").unlink()
    resumed = start_command("resume run").assert_exit_status()
    assert resumed.out == "The total is 14.\n"
    assert "From zero." in resumed.err
    resumed_again = start_command("resume run --json").assert_exit_status()
    assert json.loads(resumed_again.out) == {"total": 14}
    assert "From zero." in resumed_again.err
    assert start_command("status run").assert_exit_status().out.endswith("\nThe total is 14.\n")
    summary = start_command("status run --json").assert_exit_status().summary
    assert (summary["result"], summary["notes"]) == ({"total": 14}, ["From zero."])


def test_command_without_tasks_or_with_usage_error_starts_no_run(start_command, monkeypatch):
    without_tasks = start_command("sums squares --count 0 --json").assert_exit_status()
    assert (without_tasks.summary, without_tasks.err) == ({"total": [0]}, "There are none.\n")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert start_command("sums squares --count 0").assert_exit_status().out == "0 \\xb1 0\n"
    start_command("sums squares --count=-1").assert_usage_error("must not be negative")
    help_text = start_command("sums squares --help").assert_exit_status().out
    assert all(part in help_text for part in ("Sum the squares.", "--count", "--task-timeout"))
    assert not Path("spits-runs").exists()


def test_broken_plugin_reports_its_error_and_other_commands_work(start_command, sandbox):
    sandbox.write_file("site/sums.py", PLUGIN_SOURCE.replace("count: int = 4", "workers: int = 4"))
    start_command("sums squares").assert_usage_error(
        "sums, cannot be loaded", "workers is a run option"
    )
    listing = start_command("--help").assert_exit_status()
    assert "ncrs" in listing.out
    assert "cannot be loaded" in listing.err


def test_parse_job_command_builds_job_of_plugin_command(start_command):
    loaded_job, options = parse_job_command(["sums", "squares", "--count", "7", "--retries", "5"])
    assert (loaded_job.job.count, options.retries) == (7, 5)
    with pytest.raises(UsageError, match="has no tasks"):
        parse_job_command(["sums", "squares", "--count", "0"])
    for arguments in (["sums"], ["status", "run"], ["sim", "run", "paper"], ["nonsense"]):
        with pytest.raises(UsageError, match=r"`run \.\.\.`.*`sums squares \.\.\.`"):
            parse_job_command(arguments)
