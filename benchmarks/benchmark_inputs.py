"""The size of a benchmark's workload, and its external data."""

import os
import sys
from pathlib import Path

SCALE = float(os.environ.get("SCALE", 1))
"""Multiplies the size of each workload. The documented figures use 1."""

DATA_SOURCES = {
    "spot prices": "the git history of the SkyPilot catalog, https://github.com/skypilot-org/skypilot-catalog",
    "speeds": "Spare Cores, https://github.com/SpareCores/sc-data",
    "CoreMark": "https://github.com/vantage-sh/ec2instances.info",
    "availability": "preemption/1-node/aws-04-19-2023 of https://github.com/skypilot-org/spot-traces",
    "Google trace": "Google's clusterdata-2011-2, https://github.com/google/cluster-data/blob/master/ClusterData2011_2.md",
    "LCG log": "the Parallel Workloads Archive, https://www.cs.huji.ac.il/labs/parallel/workload/l_lcg/",
    "LANL failures": "Los Alamos National Laboratory, https://usrc.lanl.gov/data/failure-data.php",
}


def scale_count(count: int) -> int:
    return max(1, round(count * SCALE))


def require_data(path: Path, source_name: str) -> None:
    """Exit with the public source of `path` if it does not exist."""
    if not path.exists():
        sys.exit(
            f"{path} does not exist. This benchmark needs data that SPITS does not include. "
            f"It comes from {DATA_SOURCES[source_name]}"
        )
