"""Runs of `spits pi` and the simulators open with their jobs, results and stored errors."""

import json
from pathlib import Path

import pytest

from tests.released.restore import get_sample_id, list_samples, restore_sample

FAILED_SAMPLES = list_samples("simulators/*-error")
FINISHED_SAMPLES = [path for path in list_samples("simulators/*") if path not in FAILED_SAMPLES]


def remove_status():
    """Return the stored status, and delete it so that a resume replays the journal."""
    status_path = Path("run/status.json")
    stored_status = json.loads(status_path.read_text())
    status_path.unlink()
    return stored_status


def get_expected_output(stored_status):
    return f"{stored_status['text'] or stored_status['result']}\n"


@pytest.mark.parametrize(
    "sample",
    [
        pytest.param(sample, marks=pytest.mark.long if "datacenter" in sample.name else ())
        for sample in FINISHED_SAMPLES
    ],
    ids=get_sample_id,
)
def test_report_is_rebuilt_from_journal_without_workers(sandbox, sample):
    restore_sample(sample)
    stored_status = remove_status()
    output = sandbox.start_spits("resume", "run", "--workers", 0).assert_exit_status().out
    assert output == get_expected_output(stored_status)


@pytest.mark.long
@pytest.mark.parametrize("sample", FINISHED_SAMPLES, ids=get_sample_id)
def test_stored_job_computes_same_report_without_journal(sandbox, sample):
    """Only work() reads most attributes of the stored job, so a replay does not check them."""
    restore_sample(sample)
    stored_status = remove_status()
    for segment in Path("run/journal").glob("*.seg"):
        segment.unlink()
    output = sandbox.start_spits("resume", "run").assert_exit_status().out
    assert output == get_expected_output(stored_status)


@pytest.mark.parametrize("sample", FAILED_SAMPLES, ids=get_sample_id)
def test_error_stored_as_result_is_raised_without_workers(sandbox, sample):
    restore_sample(sample)
    stored_error = remove_status()["error"]
    sandbox.start_spits("resume", "run", "--workers", 0).assert_usage_error(stored_error)
