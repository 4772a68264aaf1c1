"""Reads the tables about instance types: the catalog, the speeds and the boot times."""

from pathlib import Path

import polars as pl

from spits.errors import UsageError
from spits_optimizer.model import InstanceTypeSpec
from spits_optimizer.simulator.readers.prices import TYPE_HEADINGS
from spits_optimizer.simulator.readers.table import TextTable, read_table

_CATALOG_HEADINGS = {
    "type": TYPE_HEADINGS,
    "vCPUs": ("vCPUs", "vCPU", "CPUs", "Cores"),
    "memory": ("MemoryGiB", "Memory", "RAM"),
    "price": ("Price", "OnDemandLinux", "OnDemandPrice", "OnDemand"),
    "region": ("Region",),
}
_SPEED_HEADINGS = {"type": TYPE_HEADINGS, "speed": ("Speed", "UnitsPerSecond", "Rate", "Score")}
_BOOT_HEADINGS = {"start": ("machine_start", "Start"), "end": ("user_data_end", "End", "Ready")}


def read_catalog(
    path: Path, region: str | None
) -> tuple[dict[str, InstanceTypeSpec], dict[str, float]]:
    """Return the specs and the known on-demand prices, both by instance type."""
    table = _parse_type_column(read_table(path, _CATALOG_HEADINGS, ("type", "vCPUs")))
    if "region" in table:
        table.lowercase_column("region")
        regions = table.frame["region"].drop_nulls().unique().sort().to_list()
        if (region and region not in regions) or (not region and len(regions) > 1):
            raise UsageError(f"{path} covers {', '.join(regions)}. Choose one with `region`.")
        if region:
            table.filter_rows(pl.col("region") == region)
    table.require_values("vCPUs")
    for column in ("vCPUs", "memory", "price"):
        if column in table:
            table.parse_positive_numbers(column)
            table.reject_conflicts(["type"], column, "type; keep one region and system")
    table.reject_rows(pl.col("vCPUs") % 1 != 0, "vCPUs", "is not a whole number")
    rows = table.frame.to_dicts()
    specs = {
        row["type"]: InstanceTypeSpec(row["type"], int(row["vCPUs"]), row.get("memory") or 0)
        for row in rows
    }
    return specs, {row["type"]: row["price"] for row in rows if row.get("price")}


def read_speeds(path: Path) -> dict[str, float]:
    table = _parse_type_column(read_table(path, _SPEED_HEADINGS, ("type", "speed")))
    table.require_values("speed")
    table.parse_positive_numbers("speed")
    table.reject_conflicts(["type"], "speed", "type; keep one")
    return dict(table.frame.select("type", "speed").iter_rows())


def read_boot_times(path: Path) -> list[float]:
    """Return the sorted durations of the measured launches, in seconds."""
    table = read_table(path, _BOOT_HEADINGS, ("start", "end"))
    table.filter_rows(pl.col("start").is_not_null() & pl.col("end").is_not_null())
    table.parse_times("start")
    table.parse_times("end")
    table.reject_rows(pl.col("end") < pl.col("start"), "end", "is before its start")
    if not table.frame.height:
        raise UsageError(f"{path} has no launch with both a start and an end.")
    return sorted((table.frame["end"] - table.frame["start"]).to_list())


def _parse_type_column(table: TextTable) -> TextTable:
    """Validate the `type` column and drop any total row."""
    table.parse_names("type")
    table.filter_rows(pl.col("type") != "total")
    if not table.frame.height:
        raise UsageError(f"{table.path} has headings, but no rows.")
    return table
