"""The manual's grid commands, with small synthetic logs."""

import gzip
import lzma
import re
from pathlib import Path

import pytest

from spits_apps.grid.strategy_names import STRATEGY_NAMES
from tests.docs.code_blocks import ROOT, get_code_block, read_page
from tests.grid.grids import format_swf_line

LOG = gzip.compress("".join(format_swf_line(60 * n, 900, site=n % 3) for n in range(300)).encode())
REPAIRS = lzma.compress(b"System,Down Time\n2,10\n2,30\n2,45\n2,60\n2,120\n2,600\n")


@pytest.mark.long
def test_availability_output_matches_manual(sandbox):
    command, expected_output = get_code_block("docs/apps/grid.md", "$ spits grid").split("\n", 1)
    assert (
        sandbox.start_shell(command.removeprefix("$ ")).assert_exit_status().out == expected_output
    )


@pytest.mark.long
def test_compare_run_and_tune_grid(sandbox):
    Path("jobs.swf.gz").write_bytes(LOG)
    steps = sandbox.run_each_line(get_code_block("docs/apps/grid.md", "spits grid example"))
    built_in, _ = next(steps), next(steps)
    sandbox.write_file(
        "grid.toml", Path("grid.toml").read_text().replace("jobs = 20000", "jobs = 200")
    )
    run, tune, from_log, availability = steps
    assert all(name in built_in.out and name in from_log.out for name in STRATEGY_NAMES)
    assert Path("out/compare.png").read_bytes().startswith(b"\x89PNG")
    assert "200 jobs" in run.out and re.search("Strategy +least-time", run.out)
    assert re.search(r"--weights \S+=", tune.out) and "3 clusters, 300 jobs" in from_log.out
    assert "The fewest that reach 0.999" in availability.out


@pytest.mark.release
@pytest.mark.timeout(900)
def test_built_in_grid_findings_match_benchmark_output(sandbox):
    Path("LCG-2005.swf.gz").write_bytes(LOG)
    Path("LA-UR-05-7318-failure-data-1996-2005.csv.xz").write_bytes(REPAIRS)
    Path("benchmarks").symlink_to(ROOT / "benchmarks")
    findings = sandbox.start_shell(
        get_code_block("docs/benchmarks/grid-findings.md", "grid_findings.py")
    )
    findings.wait()
    tables = dict(re.findall(r"(.+)\n\n((?:\|.*\n)+)", findings.assert_exit_status().out))
    assert tables["Built in"].split("\n", 2)[2] in read_page("docs/benchmarks/grid-findings.md")
    assert {"The log, on uneven sites", "Upkeep under least-time"} <= tables.keys()


@pytest.mark.release
def test_tuned_weights_match_manual(sandbox):
    Path("LCG-2005.swf.gz").write_bytes(LOG)
    built_in, from_log = sandbox.run_each_line(
        get_code_block("docs/benchmarks/grid-findings.md", "spits grid tune")
    )
    assert f"`{re.search('--weights (.*)', built_in.out)[1]}`" in read_page(
        "docs/benchmarks/grid-findings.md"
    )
    assert "300 jobs" in from_log.out and "--weights" in from_log.out
