"""Writes samples of `spits pi` and the simulators, which together pickle each of their classes."""

from tests.datacenter.clusters import FINISH, SCHEDULE, SUBMIT, format_task_event, write_trace
from tests.released.writers.recorder import Recorder

CLUSTERS = """
[defaults]
mtbf = { kind = "weibull", mean = "100h", shape = 0.7 }
mttr = "2h"

[[cluster]]
name = "large"
nodes = 4
spares = 1

[[cluster]]
name = "small"
nodes = 2
speed = 2.0

[[link]]
between = ["large", "small"]
mbps = 80
"""
GRID = '[load]\njobs = 30\nruntime = { kind = "exponential", mean = "1h" }\n' + CLUSTERS
SWF_LOG = "".join(
    f"{index} {600 * index} 0 {900 * index} {1 + index % 2} -1 -1 -1 -1 -1 1 {'-1 ' * 7}\n"
    for index in range(1, 9)
)
DATACENTER_LOAD = """
until = "30m"
load.machines = { count = 2 }
load.initial = { tasks = 2, cpu = 0.1, memory = 0.1, duration = "1000s" }

[load.arriving]
job_gap = { kind = "exponential", mean = "1m" }
cpu = 0.2
memory = { kind = "uniform", low = 0.1, high = 0.3 }
duration = { kind = "exponential", mean = "5m" }
"""
SPOT_MARKET_FILES = {
    "catalog.csv": "InstanceType,vCPUs,MemoryGiB,Price\nc.fast,8,16,3.0\nm.slow,4,16,1.5\n",
    "speeds.csv": "type,speed\nc.fast,100\nm.slow,20\n",
    "prices.csv": """\
Timestamp,AvailabilityZone,InstanceType,SpotPrice
2023-05-31T00:00:00Z,us-east-1a,c.fast,1.0
2023-05-31T00:00:00Z,us-east-1b,c.fast,1.2
2023-05-31T00:00:00Z,us-east-1a,m.slow,0.4
""",
    "trace.json": '{"metadata": {"gap_seconds": 300}, "data": [1, 1, 0, 1]}\n',
    "scenario.toml": """\
prices = "prices.csv"
catalog = "catalog.csv"
speeds = "speeds.csv"
start = 2023-06-01T00:00:00Z
instances = 2
work = 1e5
phases = [{ after = 0.5, factor = 0.5 }]
availability = { us-east-1a = "trace.json" }
""",
}

# Only a task detects these errors, so the journal stores each as that task's result.
UNRELIABLE_GRID = """
load = { jobs = 10, runtime = "1000000h" }
cluster = [{ name = "unreliable", nodes = 100, mtbf = "1h", mttr = "1s" }]
"""
# The expected task count is below the limit of 20 million. Seed 36 draws a count above it.
OVERSIZED_LOAD = """
until = "30m"
load.machines = { count = 1 }

[load.arriving]
job_gap = { kind = "exponential", mean = "30m" }
tasks_per_job = 19e6
cpu = 0.1
memory = 0.1
duration = "1m"
"""

FINISHED_RUNS = [
    ("pi", "pi 4 1000", {}),
    (
        "grid-compare",
        "grid compare grid.toml --log jobs.swf --weights fastest=1,least-risk=2e4 --replications 2",
        {"grid.toml": CLUSTERS, "jobs.swf": SWF_LOG},
    ),
    (
        "grid-tune",
        "grid tune grid.toml --searches 1 --generations 1 --search-replications 1 --replications 2",
        {"grid.toml": GRID},
    ),
    (
        "grid-availability",
        "grid availability --nodes 4 --mtbf 100h --mttr 10h --target 0.9 --failures 1000 "
        "--replications 2",
        {},
    ),
    (
        "datacenter-sweep",
        "datacenter sweep load.toml --vary load.machines.count=1,2 --replications 2",
        {"load.toml": DATACENTER_LOAD},
    ),
    ("sim-compare", "sim compare scenario.toml --seeds 1", SPOT_MARKET_FILES),
]
FAILED_RUNS = [
    ("grid-error", "grid run grid.toml --replications 1", {"grid.toml": UNRELIABLE_GRID}),
    (
        "datacenter-error",
        "datacenter run load.toml --replications 1 --seed 36",
        {"load.toml": OVERSIZED_LOAD},
    ),
]


def write_simulator_samples(sample_directory):
    for runs, exit_status in [(FINISHED_RUNS, 0), (FAILED_RUNS, 2)]:
        for name, command, files in runs:
            recorder = Recorder(sample_directory, f"simulators/{name}", files)
            recorder.run_spits(command, exit_status=exit_status)
            recorder.save_sample()

    recorder = Recorder(sample_directory, "simulators/datacenter-validate")
    events = [
        format_task_event(700, SUBMIT),
        format_task_event(710, SCHEDULE, host=5),
        format_task_event(2000, FINISH, host=5),
    ]
    write_trace(recorder.directory / "trace", events)
    recorder.run_python("-P", "-m", "spits", "datacenter", "prepare", "trace", "-o", "workload")
    recorder.run_spits("datacenter validate workload --replications 2")
    recorder.save_sample(excluded_files=["trace"])
