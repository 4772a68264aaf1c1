"""Writes samples of runs whose code a script defines, and which therefore store bytecode."""

import subprocess

from tests.released.writers.recorder import Recorder


def write_script_samples(sample_directory, python):
    """Write the samples with the interpreter `python`, which must have this release installed."""
    version_query = "import sys; print(*sys.version_info[:2], sep='.')"
    version = subprocess.check_output([python, "-c", version_query], text=True).strip()
    for name, script_name, is_finished in [
        ("map-finished", "map_results", True),
        ("map-unfinished", "map_tasks", False),
        ("job-finished", "job", True),
        ("job-unfinished", "job", False),
    ]:
        files = {} if is_finished else {"fail": ""}
        recorder = Recorder(sample_directory, f"scripts/python{version}/{name}", files, python)
        recorder.run_script(script_name, exit_status=0 if is_finished else 1)
        recorder.save_sample()
