"""Compares `auto` with the other policies in the simulator, on real prices and measured speeds.

    python benchmarks/auto_policy.py DATA [--part cost|stress|deadline] [--seeds N] [--tuning]

DATA is a directory with prices/us-east-1_2022-12_2023-12.csv.gz, catalog/us-east-1_2024-06.csv,
speeds/*.csv and availability/us-east-1?_intel_64.json.
docs/benchmarks/running-benchmarks.md lists their sources.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

from benchmark_inputs import require_data, scale_count

import spits
from spits_optimizer.model import LaunchAction, ScalingPlan, SwapAction, TerminateAction
from spits_optimizer.policies.pool_selector import PoolSelector
from spits_optimizer.simulator.readers.instance_tables import read_speeds
from spits_optimizer.simulator.run import simulate_run
from spits_optimizer.simulator.scenario_loader import load_scenario

TUNING_DATES = ["2023-01-15", "2023-03-15", "2023-05-15", "2023-09-15", "2023-11-15"]
HELD_OUT_DATES = ["2023-04-15", "2023-07-15", "2023-10-15", "2023-12-01"]
TUNING_TABLES = ["encryption", "floating_point", "integer", "physics"]
HELD_OUT_TABLE = "stress_ng"
JOB_SECONDS = {"26 min": 26 * 60, "4 h": 4 * 3600}
INSTANCES = 15
STRESS_SETTINGS = {
    "interruptions": {"interruptions_per_hour": 0.2},
    "drift": {"drift": 0.3},
    "wrong prior": {},
}
REFERENCE_POLICY = "batch 100%"
CHANGEOVER_SECONDS = (120, 240)


def require_spot_data(data_directory):
    require_data(data_directory / "prices/us-east-1_2022-12_2023-12.csv.gz", "spot prices")
    require_data(data_directory / "catalog/us-east-1_2024-06.csv", "spot prices")
    for table in (*TUNING_TABLES, HELD_OUT_TABLE):
        require_data(data_directory / f"speeds/{table}.csv", "speeds")
    require_data(data_directory / "speeds/coremark.csv", "CoreMark")
    for zone in "bcd":
        require_data(data_directory / f"availability/us-east-1{zone}_intel_64.json", "availability")


def load_scenario_text(text):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "scenario.toml").write_text(text)
        return load_scenario(f"{directory}/scenario.toml")


def load_markets(data_directory, dates):
    """Load a scenario for each date and type set, with placeholder speeds and work."""
    type_sets = {"16": list(load_scenario("paper").specs), "55": ["*"]}
    return {
        (date, name): load_scenario_text(
            f'prices = "{data_directory}/prices/us-east-1_2022-12_2023-12.csv.gz"\n'
            f'catalog = "{data_directory}/catalog/us-east-1_2024-06.csv"\n'
            f'speeds = "{data_directory}/speeds/integer.csv"\n'
            f"start = {date}\ntypes = {types}\ninstances = {INSTANCES}\n"
            "work = 1\ntasks = 20000\nnoise = 0.03\n"
        )
        for date, (name, types) in product(dates, type_sets.items())
    }


def get_initial_mixes(resolved):
    """Return the default `initial` types, and a selection spread evenly over all types."""
    types = list(resolved.specs)
    spread = tuple(types[index * len(types) // INSTANCES] for index in range(INSTANCES))
    return {"default mix": (), "spread mix": spread}


def add_job(resolved, speeds, seconds):
    """Set a job that takes `seconds` on the spread mix, as the paper's took 26 min on its mix."""
    work = (seconds - 60) * sum(
        speeds[instance_type] for instance_type in get_initial_mixes(resolved)["spread mix"]
    )
    return replace(resolved, phases=[(0.0, speeds)], scenario=replace(resolved.scenario, work=work))


def list_policy_settings(resolved):
    """Return the settings to compare. `auto` uses only its defaults.

    All use an interval of one minute, because longer intervals only increase the cost.
    """
    published_settings = {"guarded": {"policy": "guarded"}}
    published_settings |= {
        f"batch {fraction:.0%}": {"policy": "batch", "batch": fraction}
        for fraction in (0.2, 0.5, 1.0)
    }
    settings = {("auto", ""): {"policy": "auto"}}
    for surge in (0, INSTANCES):
        settings["cheapest", f"surge {surge}"] = {"policy": "cheapest", "surge": surge}
        for (name, overrides), (mix, initial) in product(
            published_settings.items(), get_initial_mixes(resolved).items()
        ):
            settings[name, f"surge {surge}, {mix}"] = overrides | {
                "surge": surge,
                "initial": initial,
            }
    return settings


def run_case(scenarios, speed_tables, only_auto, case):
    date, types, table, length, seed, stress = case
    speeds = speed_tables[table]
    if stress == "wrong prior":  # the better a family's CoreMark, the slower it is
        cores = {
            instance_type: spec.vcpus
            for instance_type, spec in scenarios[date, types].specs.items()
        }
        speeds = {
            instance_type: speeds[instance_type]
            * (speed_tables["coremark"][instance_type] / vcpus / 2e4) ** -2
            for instance_type, vcpus in cores.items()
        }
    resolved = add_job(scenarios[date, types], speeds, JOB_SECONDS[length])
    return {
        key: simulate_run(resolved, seed, **overrides, **STRESS_SETTINGS.get(stress, {}))[0]
        for key, overrides in list_policy_settings(resolved).items()
        if key[0] == "auto" or not only_auto
    }


def print_summary_row(title, results):
    """Print the mean excess, with each other policy at its best setting for these cases."""
    assert all(result.state == "done" for case in results for result in case.values())
    excess = {key: fmean(case[key].excess for case in results) for key in results[0]}
    minutes = {key: fmean(case[key].seconds for case in results) / 60 for key in results[0]}
    auto = ("auto", "")
    line = f"{title:24}{len(results):6}{excess[auto]:8.1%}"
    if len(excess) == 1:
        mean_swaps = fmean(case[auto].swaps for case in results)
        print(f"{line}{minutes[auto]:8.1f} min{mean_swaps:6.1f} swaps")
        return
    paper, cheapest, reference = (
        min((key for key in excess if is_selected(key[0])), key=excess.get)
        for is_selected in (
            lambda name: name not in ("auto", "cheapest"),
            "cheapest".__eq__,
            REFERENCE_POLICY.__eq__,
        )
    )
    ratio = minutes[auto] / minutes[reference]
    print(f"{line}{excess[paper]:8.1%}{excess[cheapest]:10.1%}{ratio:7.2f}   {', '.join(paper)}")


def compare_policies(data_directory, seeds, part, tuning, only_auto):
    dates = TUNING_DATES + ([] if tuning else HELD_OUT_DATES)
    names = TUNING_TABLES + ([] if tuning else [HELD_OUT_TABLE])
    speed_tables = {
        name: read_speeds(data_directory / f"speeds/{name}.csv") for name in [*names, "coremark"]
    }
    stresses = [None]
    if part == "stress":
        dates, seeds, stresses = dates[::2], 1, list(STRESS_SETTINGS)
    cases = list(product(dates, ["16", "55"], names, JOB_SECONDS, range(seeds), stresses))
    cases = cases[: scale_count(len(cases))]
    case_results = spits.map(
        partial(run_case, load_markets(data_directory, dates), speed_tables, only_auto), cases
    )
    groups = defaultdict(list)
    for (date, types, table, length, _, stress), result in zip(cases, case_results, strict=True):
        held_out = date in HELD_OUT_DATES or table == HELD_OUT_TABLE
        titles = [f"{types} types, {length}", f"all, {length}", "all"]
        titles += [f"held out, {length}", "held out"] if held_out else []
        for title in [stress, f"{stress}, {length}"] if stress else titles:
            groups[title].append(result)
    print("Mean excess, simulated   cases    auto   paper  cheapest   time   the paper's best")
    for title in sorted(groups):
        print_summary_row(title, groups[title])


def plan_uniform_progress(work_seconds, deadline, changeover, snapshot, state):
    """Wu et al., "Can't Be Late", NSDI 2024, for one type and a known job length."""
    progress = snapshot.progress
    completed_seconds = (
        work_seconds * progress.completed_tasks / progress.total_tasks if progress else 0
    )

    def is_behind_schedule(lookahead_seconds):
        return (
            completed_seconds
            < work_seconds * (snapshot.elapsed_seconds + lookahead_seconds) / deadline
        )

    is_on_demand_until_end = (
        state.get("to the end")
        or snapshot.seconds_to_deadline < work_seconds - completed_seconds + 2 * changeover
    )
    on_demand_instances = [instance for instance in snapshot.instances if not instance.spot]
    keeps_on_demand = bool(on_demand_instances) and is_behind_schedule(2 * changeover)
    any_pool, spot = snapshot.prices[0], next(iter(PoolSelector(snapshot).available_pools), None)
    plan = ScalingPlan(wait_reason="ahead")
    if is_on_demand_until_end:
        booting_spot_instances = [
            instance
            for instance in snapshot.instances
            if instance.spot and instance.busy_fraction is None
        ]
        launches = (
            LaunchAction(any_pool.type, any_pool.zone, "", spot=False),
        ) * snapshot.missing_instance_count
        plan = ScalingPlan(
            (),
            launches,
            tuple(TerminateAction(instance.id, "") for instance in booting_spot_instances),
        )
    elif spot and not keeps_on_demand:
        swaps = tuple(
            SwapAction(instance.id, spot.type, spot.zone, "", None)
            for instance in on_demand_instances
        )
        plan = ScalingPlan(
            swaps, (LaunchAction(spot.type, spot.zone, ""),) * snapshot.missing_instance_count
        )
    elif keeps_on_demand or is_behind_schedule(0):
        plan = ScalingPlan(
            launches=(LaunchAction(any_pool.type, any_pool.zone, "", False),)
            * snapshot.missing_instance_count
        )
    else:
        plan = ScalingPlan(
            terminations=tuple(
                TerminateAction(instance.id, "") for instance in on_demand_instances
            ),
            wait_reason="ahead",
        )
    return plan, {"to the end": is_on_demand_until_end}


def run_deadline_case(scenarios, case):
    zones, instances, hours, work_fraction, seed = case
    work_seconds, resolved = hours * 3600, scenarios[zones]
    deadline = work_seconds / work_fraction
    work = work_seconds * instances * resolved.phases[0][1]["r5.16xlarge"]
    overrides = {"instances": instances, "surge": instances, "work": work, "deadline": deadline}
    references = [
        partial(plan_uniform_progress, work_seconds, deadline, changeover)
        for changeover in CHANGEOVER_SECONDS
    ]
    case_results = [
        simulate_run(resolved, seed, policy, **overrides)[0] for policy in (None, *references)
    ]
    on_demand = instances * resolved.on_demand_prices["r5.16xlarge"] * (work_seconds + 60) / 3600
    return [
        (result.state == "done" and result.seconds <= deadline, result.cost / on_demand)
        for result in case_results
    ]


def compare_deadline_policies(data_directory, seeds):
    scenarios = {
        zones: load_scenario_text(
            f'catalog = "{data_directory}/catalog/us-east-1_2024-06.csv"\n'
            f'speeds = "{data_directory}/speeds/integer.csv"\n'
            f'types = ["r5.16xlarge"]\nzones = {list(zones)}\ninstances = 1\nwork = 1\n'
            "tasks = 20000\n[availability]\n"
            + "".join(
                f'{zone} = "{data_directory}/availability/us-east-1{zone}_intel_64.json"\n'
                for zone in zones
            )
        )
        for zones in ("b", "c", "d", "bcd")
    }
    cases = list(product(scenarios, (1, 8), (2, 10), (0.5, 0.7, 0.85, 0.95), seeds))
    cases = cases[: scale_count(len(cases))]
    groups = defaultdict(list)
    for case, result in zip(
        cases, spits.map(partial(run_deadline_case, scenarios), cases), strict=True
    ):
        for title in (f"zones {case[0]}", f"work is {case[3]:.0%} of the time", "all"):
            groups[title].append(result)
    print("Deadlines met, and cost as a share of on demand, simulated")
    print(
        f"{'':26}{'cases':>6}{'auto':>18}"
        + "".join(f"{f'UP, d = {changeover} s':>18}" for changeover in CHANGEOVER_SECONDS)
    )
    for title, results in sorted(groups.items()):
        means = [
            fmean(case[policy][metric_index] for case in results)
            for policy in range(3)
            for metric_index in (0, 1)
        ]
        print(f"{title:26}{len(results):6}" + "".join(f"{mean:9.1%}" for mean in means))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--part", choices=["cost", "stress", "deadline"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--tuning", action="store_true", help="exclude the held-out dates and speed table"
    )
    parser.add_argument("--only-auto", action="store_true")
    options = parser.parse_args()
    require_spot_data(options.data)
    for part in [options.part] if options.part else ["cost", "stress", "deadline"]:
        if part == "deadline":
            first = 1000 if options.tuning else 0
            compare_deadline_policies(options.data, range(first, first + 4 * options.seeds))
        else:
            compare_policies(options.data, options.seeds, part, options.tuning, options.only_auto)
