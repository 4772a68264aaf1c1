"""Check that the other commands scale linearly: each is timed at one size and at ten times that.

A `prepare_*` function writes its input files in the working directory, and returns the arguments
of its `spits` command.
"""

import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

from benchmark_inputs import scale_count
from contenders import SPITS_COMMAND

from spits_apps.ncrs.synthetic import Plane, Survey

ZONES = [f"us-east-1{letter}" for letter in "abcd"]


def prepare_ncrs(scale):
    survey = Survey((Plane(300, 6),), midpoint_count=scale_count(30 * scale), sample_count=200)
    survey.write_segy(Path("line.sgy"))
    return "ncrs line.sgy -o out"


def prepare_exec(scale):
    file_names = [f"{index}.txt" for index in range(scale_count(400 * scale))]
    for file_name in file_names:
        Path(file_name).write_text("text")
    Path("list").write_text("\n".join(file_names))
    return "exec --each list -o out -- cp {in} {out}"


def prepare_pi(scale):
    return f"pi --blocks {scale_count(1000 * scale)}"


def prepare_optimizer_plan(scale):
    rng = random.Random(scale)
    prices = [
        {"type": f"c5.{size}xlarge", "zone": zone, "price": rng.uniform(1, 2)}
        for size in range(1, 20)
        for zone in ZONES
    ]
    instances = []
    for index in range(scale_count(200 * scale)):
        rate = {"rate_mean": rng.uniform(1, 9), "rate_stddev": 0.1}
        instances.append({"id": f"i-{index}"} | rng.choice(prices) | rate)
    Path("snapshot.json").write_text(json.dumps({"instances": instances, "prices": prices}))
    return "optimizer plan snapshot.json"


def prepare_sim_prices(scale):
    header = "Timestamp,InstanceType,AvailabilityZone,SpotPrice\n"
    rows = (
        f"{1_700_000_000 + index},c{index % 7}.large,{ZONES[index % 4]},0.{index % 89 + 10}\n"
        for index in range(scale_count(200_000 * scale))
    )
    Path("prices.csv").write_text(header + "".join(rows))
    return "sim prices prices.csv"


def prepare_sim_compare(scale):
    return f"sim compare paper --seeds {scale_count(2 * scale)}"


def prepare_estimate(scale):
    fleet_text = 'region = "us-east-1"\ninstances = 8\ntypes = ["c5.*"]\nmax_cost = 99'
    Path("fleet.toml").write_text(fleet_text)
    block_count = scale_count(10**7 * scale)
    return f"estimate --config fleet.toml --sample-time 1s -- pi --blocks {block_count}"


def prepare_grid_run(scale):
    example_text = subprocess.check_output([*SPITS_COMMAND, "grid", "example"], text=True)
    job_count = scale_count(20_000 * scale)
    Path("grid.toml").write_text(example_text.replace("jobs = 20000", f"jobs = {job_count}"))
    return "grid run grid.toml -o out --replications 2"


def prepare_datacenter_run(scale):
    return f"datacenter run -o out --replications 2 --until {scale_count(2 * scale)}h"


CASES = {
    "ncrs, 30 midpoints": prepare_ncrs,
    "exec, 400 files": prepare_exec,
    "pi, 1,000 blocks": prepare_pi,
    "optimizer plan, 200 instances": prepare_optimizer_plan,
    "sim prices, 200,000 rows": prepare_sim_prices,
    "sim compare, 2 seeds": prepare_sim_compare,
    "estimate, 10 million tasks": prepare_estimate,
    "grid run, 20,000 jobs": prepare_grid_run,
    "datacenter run, 2 hours": prepare_datacenter_run,
}


def measure_command_seconds(prepare_command, scale):
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        command = [*SPITS_COMMAND, *prepare_command(scale).split()]
        start_time = time.monotonic()
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            raise SystemExit(process.stderr)
        return time.monotonic() - start_time


def disable_aws_credentials():
    """Hide every source of AWS credentials, so that `spits estimate` uses its built-in prices."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
    )


def main():
    disable_aws_credentials()
    for label, prepare_command in CASES.items():
        measure_command_seconds(prepare_command, 1)  # fills the compilation caches
        small_seconds = measure_command_seconds(prepare_command, 1)
        large_seconds = measure_command_seconds(prepare_command, 10)
        print(f"{label:32}{small_seconds:6.1f} s{large_seconds:6.1f} s", flush=True)


if __name__ == "__main__":
    main()
