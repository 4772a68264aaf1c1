"""Runs whose code a script defines open and resume, whichever Python stored their bytecode."""

import json
import sys
from pathlib import Path

import pytest

from tests.processes import read_integers
from tests.released.restore import get_sample_id, list_samples, restore_sample

CURRENT_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"

MISSING_TASKS = {
    "map-finished": set(),
    "map-unfinished": {9},
    "job-finished": set(),
    "job-unfinished": {7},
}


def is_current_python(sample):
    return sample.parent.name == CURRENT_PYTHON


def parametrize_samples(name_pattern):
    samples = list_samples(f"scripts/*/{name_pattern}")
    return pytest.mark.parametrize("sample", samples, ids=get_sample_id)


def build_expected_output(sample, missing_task_scale=3):
    """Return what the script prints. The stored results were computed with a scale of 3."""
    is_job = sample.name.startswith("job")
    areas, squares = [], []
    for side in range(10):
        scale = missing_task_scale if side in MISSING_TASKS[sample.name] else 3
        areas.append(scale * side**2 + (100 if is_job else 0))
        side_text = f"Side(length={side})" if sample.name == "map-unfinished" else side
        squares.append(f"Square(side={side_text}, area={areas[-1]})")
    square_list = f"[{', '.join(squares)}]"
    if is_job:
        return f"Summary(squares={square_list}, total_area={sum(areas)})\n"
    return f"{square_list}\n"


def edit_script(old_text, new_text):
    source = Path("script.py").read_text()
    assert source.count(old_text) == 1
    Path("script.py").write_text(source.replace(old_text, new_text))


def get_computed_tasks():
    return set(read_integers("computed.log"))


@parametrize_samples("*")
def test_unedited_script_gets_all_results_and_computes_only_missing_tasks(sandbox, sample):
    restore_sample(sample)
    output = sandbox.start_python("script.py").assert_exit_status().out
    assert output == build_expected_output(sample)
    assert get_computed_tasks() == MISSING_TASKS[sample.name]


@pytest.mark.long
@parametrize_samples("*")
def test_resumed_run_opens_again_without_computing(sandbox, sample):
    restore_sample(sample)
    sandbox.start_python("script.py").assert_exit_status()
    Path("computed.log").unlink(missing_ok=True)
    output = sandbox.start_python("script.py").assert_exit_status().out
    assert output == build_expected_output(sample)
    assert get_computed_tasks() == set()


@parametrize_samples("job-finished")
def test_script_rebuilds_final_value_from_journal(sandbox, sample):
    restore_sample(sample)
    Path("run/status.json").unlink()
    Path("run/result.pickle").unlink()
    output = sandbox.start_python("script.py").assert_exit_status().out
    assert output == build_expected_output(sample)
    assert get_computed_tasks() == set()


@parametrize_samples("*")
def test_script_with_edited_function_is_rejected(sandbox, sample):
    restore_sample(sample)
    edit_script("**2", "**3")
    sandbox.start_python("script.py").assert_usage_error("changed")
    assert get_computed_tasks() == set()


@parametrize_samples("*-unfinished")
def test_unedited_script_with_changed_global_is_rejected(sandbox, sample, monkeypatch):
    restore_sample(sample)
    monkeypatch.setenv("SAMPLE_SCALE", "4")
    sandbox.start_python("script.py").assert_usage_error("changed", "SCALE")
    assert get_computed_tasks() == set()


@parametrize_samples("*-unfinished")
def test_accept_changed_code_keeps_stored_results(sandbox, sample):
    restore_sample(sample)
    edit_script("SCALE * ", "2 * SCALE * ")
    command = sandbox.start_python("script.py", "--accept-changed-code").assert_exit_status()
    assert command.out == build_expected_output(sample, missing_task_scale=6)
    assert get_computed_tasks() == MISSING_TASKS[sample.name]


@parametrize_samples("job-unfinished")
def test_resume_command_runs_only_bytecode_of_current_python(sandbox, sample):
    restore_sample(sample)
    command = sandbox.start_spits("resume", "run", "--json")
    if is_current_python(sample):
        assert command.assert_exit_status().summary["committed"] == 10
        output = sandbox.start_python("script.py").assert_exit_status().out
        assert output == build_expected_output(sample)
        assert get_computed_tasks() == MISSING_TASKS[sample.name]
    else:
        command.assert_usage_error("resume=True")
        assert get_computed_tasks() == set()


@parametrize_samples("map-unfinished")
def test_resume_command_refers_unfinished_map_to_its_script(sandbox, sample):
    restore_sample(sample)
    sandbox.start_spits("resume", "run").assert_usage_error("resume=True")
    assert get_computed_tasks() == set()


@parametrize_samples("*-finished")
def test_resume_command_reports_finished_run_without_loading_bytecode(sandbox, sample):
    restore_sample(sample)
    stored_result = json.loads(Path("run/status.json").read_text())["result"]
    summary = sandbox.start_spits("resume", "run", "--json").assert_exit_status().summary
    assert (summary["state"], summary["committed"]) == ("done", 10)
    assert summary["result"] == stored_result
