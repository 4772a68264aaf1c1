"""The benchmarks run at a small scale. No test here checks a measured figure."""

import re

import pytest

from tests.docs.code_blocks import ROOT
from tests.processes import ISOLATED

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("command", "last_row"),
    [
        ("tiny_tasks.py", "Pool"),  # the only case that starts Dask, Ray and Parsl
        ("efficiency.py spits.map", "spits.map"),
        ("uneven_tasks.py Pool", "Pool"),
        ("large_results.py spits the", "the disk"),
        ("start_up.py spits", "spits status"),
        ("exec_rate.py", "xargs"),
        ("many_tasks.py", "text"),
        ("many_workers.py", "Cores used"),
        ("other_commands.py", "datacenter run"),
        ("optimizer_pass.py", "cheapest"),
        ("simulator_speed.py", "auto"),
        ("ncrs_kernel.py --rounds 1", "4200"),
        ("ncrs_scaling.py --rounds 1", "bare processes"),
        ("ncrs_large.py --gigabytes 0.01 --seconds 0", "MB"),
    ],
)
def test_benchmark_prints_its_last_row(sandbox, monkeypatch, command, last_row):
    if sandbox.start_python("-c", "", prefix=ISOLATED).wait():
        pytest.skip("needs network namespaces")
    monkeypatch.setenv("SCALE", "0.002")
    monkeypatch.setenv("ROUNDS", "1")
    script, *arguments = command.split()
    process = sandbox.start_python(ROOT / "benchmarks" / script, *arguments, prefix=ISOLATED)
    process.wait()
    last_line = process.assert_exit_status().out.splitlines()[-1]
    assert last_row in last_line
    assert re.search(r"\d", last_line)


@pytest.mark.parametrize(
    "command",
    [
        "auto_policy.py missing",
        "auto_conditions.py missing",
        "datacenter_speed.py missing",
        "grid_speed.py missing",
        "grid_findings.py missing missing",
    ],
)
def test_benchmark_with_missing_data_prints_source_url(sandbox, command):
    script, *arguments = command.split()
    process = sandbox.start_python(ROOT / "benchmarks" / script, *arguments).assert_exit_status(1)
    assert re.fullmatch(r".*missing\S* does not exist\. .* https://\S+\n", process.err)
