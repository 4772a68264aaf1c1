"""Runs a simulation job in the test's process, to avoid the start-up time of Workers and Numba."""

import contextlib
import pickle
import shlex
import sys

from spits.cli.main import main


def make_command_runner(group, monkeypatch, capsys):
    """Return a function that runs a subcommand of `spits GROUP` and returns its captured output."""

    def start_in_process(job, _file, options, output_stream):
        run_job_in_process(job).show(options.json, output_stream)
        return 0

    def run_command(arguments, exit_status=0):
        actual_status = main([group, *shlex.split(arguments)])
        output = capsys.readouterr()
        assert actual_status == exit_status, output.err
        return output

    monkeypatch.setattr("spits.cli.job_commands.run_new_job", start_in_process)
    # The real function would permanently redirect this process's standard output.
    monkeypatch.setattr(
        "spits.cli.job_commands.open_summary_stream", lambda _: contextlib.nullcontext(sys.stdout)
    )
    return run_command


def run_job_in_process(job):
    """Emulate `spits.run`, including the pickling of the job and its results."""
    worker_job = _copy_by_pickling(job)
    worker_job.setup_worker()
    job.begin()
    for task in job.tasks():
        job.commit(task, _copy_by_pickling(worker_job.work(task)))
    return job.finish()


def _copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))
