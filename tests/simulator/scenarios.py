from pathlib import Path

from spits_optimizer.simulator.scenario_loader import load_scenario

CATALOG = "InstanceType,vCPUs,MemoryGiB,Price\nc.fast,8,16,3.0\nm.slow,4,16,1.5\n"
SPEEDS = "type,speed\nc.fast,100\nm.slow,20\n"
PRICES = """\
Timestamp,AvailabilityZone,InstanceType,SpotPrice
2023-05-31T00:00:00Z,us-east-1a,c.fast,1.0
2023-05-31T00:00:00Z,us-east-1b,c.fast,1.2
2023-05-31T00:00:00Z,us-east-1a,m.slow,0.4
"""
DEFAULT_SETTINGS = {
    "prices": '"prices.csv"',
    "catalog": '"catalog.csv"',
    "speeds": '"speeds.csv"',
    "start": "2023-06-01T00:00:00Z",
    "instances": 4,
    "work": 1.44e6,
    "tasks": 20000,
    "boot": '"90s"',
}


def write_scenario(directory, files=(), **settings):
    """Write a job of one hour on four c.fast. `settings` are TOML values; None omits a key."""
    for name, text in (
        {"prices.csv": PRICES, "catalog.csv": CATALOG, "speeds.csv": SPEEDS} | dict(files)
    ).items():
        Path(directory, name).write_text(text)
    lines = [
        f"{key} = {value}\n"
        for key, value in (DEFAULT_SETTINGS | settings).items()
        if value is not None
    ]
    Path(directory, "scenario.toml").write_text("".join(lines))
    return str(Path(directory, "scenario.toml"))


def create_scenario(directory, files=(), **settings):
    return load_scenario(write_scenario(directory, files, **settings))
