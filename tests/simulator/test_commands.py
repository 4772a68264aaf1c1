import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from spits_optimizer.report.pages import render_fleet_page
from spits_optimizer.simulator.run import simulate_run
from spits_optimizer.simulator.scenario_loader import load_scenario
from tests.docs.code_blocks import ROOT, get_code_block
from tests.optimizer.aws_mock import REGION
from tests.optimizer.test_commands import FLEET_TOML
from tests.processes import read_lines, wait_until
from tests.simulator.scenarios import write_scenario

CHART_TITLES = ["Cost over time", "Instance lifetimes", "Units per dollar", "The Pareto front"]


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        yield browser
        browser.close()


def open_page(browser, url):
    """Open `url`, and assert that it logs no error and requests no other URL."""
    page, errors = browser.new_page(), []
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: request.url == url or errors.append(request.url))
    page.goto(url)
    assert not errors
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page


@pytest.mark.long
def test_sim_run_prints_summary_and_writes_self_contained_report(browser, sandbox):
    options = ["--policy", "batch", "--interval", "3m", "--batch", "100%", "--seed", 4]
    summary = (
        sandbox.start_spits("sim", "run", "paper", *options, "--json", "-o", "out")
        .assert_exit_status()
        .summary
    )
    result, entries = simulate_run(
        load_scenario("paper"), 4, policy="batch", interval=180, batch=1.0
    )
    names = ("cost", "seconds", "swaps", "interruptions", "oracle")
    assert summary["simulated"] and all(summary[name] == getattr(result, name) for name in names)
    assert [json.loads(line)["cost"] for line in read_lines("out/record.jsonl")] == [
        entry.cost for entry in entries
    ]
    page = open_page(browser, Path("out/report.html").absolute().as_uri())
    assert [image.get_attribute("alt") for image in page.locator("img").all()] == CHART_TITLES
    text = page.inner_text("body")
    assert "Simulated" in text and f"${result.cost:.2f}" in text
    assert all(event.reason in text for entry in entries for event in entry.events)
    page.close()


@pytest.mark.long
def test_report_escapes_user_text(browser, tmp_path):
    _, entries = simulate_run(load_scenario("paper"), 0, interruptions_per_hour=3.0)
    markup = "<img src=x onerror=alert(1)> $\\frac$"
    events = tuple(replace(event, type=markup, reason=markup) for event in entries[0].events)
    entries[0] = replace(entries[0], events=events)
    (tmp_path / "page.html").write_text(render_fleet_page(markup, entries), encoding="utf-8")
    page = open_page(browser, (tmp_path / "page.html").as_uri())
    assert page.inner_text("h1") == markup and page.locator("img").count() == 4
    page.close()


@pytest.mark.long
def test_service_serves_live_report(browser, aws, sandbox):
    sandbox.write_file("fleet.toml", FLEET_TOML)
    service = sandbox.start_spits("optimizer", "serve", "--config", "fleet.toml", "--port", 0)
    page = open_page(
        browser, wait_until(lambda: re.search(r"http://127.0.0.1:\d+", service.err))[0] + "/"
    )
    expect(page.locator("h1")).to_have_text("ours")
    aws.ec2.terminate_instances(InstanceIds=[min(aws.list_running_instances())])
    expect(page.locator("body")).to_contain_text("It ended by itself", timeout=30_000)
    page.close()
    service.terminate()
    service.assert_exit_status(130)
    sandbox.start_spits("optimizer", "report", "--config", "fleet.toml").assert_exit_status()
    assert "It ended by itself" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.release
def test_documented_comparison_matches_sim_compare_output(sandbox):
    compare = sandbox.start_spits("sim", "compare", "paper").assert_exit_status()
    assert compare.out == get_code_block("docs/benchmarks/paper.md", "Simulated: means")


def test_sim_compare_covers_all_policies_and_each_beats_baseline(sandbox):
    sandbox.start_spits("sim", "compare", "paper", "--seeds", 2, "-o", "out").assert_exit_status()
    rows = json.loads(Path("out/compare.json").read_text())["policies"]
    assert len(rows) == 28 and rows[0].keys() >= {
        "policy",
        "interval",
        "batch",
        "cost",
        "seconds",
        "excess",
    }
    assert all(row["cost"] < rows[0]["cost"] for row in rows[1:])
    assert "weighted 5m 100%" in Path("out/compare.html").read_text(encoding="utf-8")


def test_documented_scenario_runs_and_spent_budget_exits_with_status_3(sandbox):
    scenario = get_code_block("docs/how-to/simulate-spot-markets.md", "catalog =")
    shutil.copy(ROOT / "optimizer/spits_optimizer/simulator/paper/types.csv", "catalog.csv")
    shutil.copy("catalog.csv", "speeds.csv")
    sandbox.write_file("prices.csv.gz", "type,zone,price\nc5.9xlarge,a,0.5\nm5.12xlarge,a,0.8\n")
    sandbox.write_file("mine.toml", scenario)
    assert "Simulated" in sandbox.start_spits("sim", "run", "mine.toml").assert_exit_status().out
    points = (
        sandbox.start_spits("sim", "pareto", "mine.toml", "--json", "-o", "out")
        .assert_exit_status()
        .summary["points"]
    )
    assert len(points) == 4 and Path("out/pareto.html").exists()
    assert (
        "max_cost"
        in sandbox.start_spits("sim", "run", write_scenario(".", max_cost=1))
        .assert_exit_status(3)
        .err
    )


@pytest.mark.long
def test_downloaded_price_history_is_readable(aws, sandbox):
    command = ["sim", "download", "--region", REGION, "--types", "c5.*", "m5.4xlarge"]
    sandbox.start_spits(*command).assert_exit_status()
    summary = (
        sandbox.start_spits("sim", "prices", "prices.csv.gz", "--json").assert_exit_status().summary
    )
    assert (summary["rows"], summary["types"], summary["zones"]) == (24, 4, 3)
    sandbox.start_spits(*command).assert_usage_error("prices.csv.gz exists")
    sandbox.start_spits(*command, "--days", 91, "-o", "more.csv").assert_usage_error("0 to 90")
    env = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    sandbox.start_spits(*command, "-o", "more.csv", env=env).assert_usage_error(
        "No AWS credentials"
    )
    assert not Path("more.csv").exists()


def test_sim_disk_reproduces_paper_example(sandbox):
    # The paper rounds to a gp2 disk at $0.03 an hour, and IOPS at $0.10.
    options = ["--instance-price", 1, "--size-gb", 219, "--iops", 1000, "--iops-price", 0.073]
    choice = sandbox.start_spits("sim", "disk", *options, "--json").assert_exit_status().summary
    assert (choice["cheaper"], choice["margin"]) == ("gp2", pytest.approx(-0.1075))
