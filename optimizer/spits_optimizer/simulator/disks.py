"""Equation 1 of the paper: whether a gp2 disk is cheaper than a faster io1 one."""

from dataclasses import dataclass

_HOURS_PER_MONTH = 730


@dataclass(frozen=True)
class DiskChoice:
    cheaper: str
    margin: float
    """The equation's left side, in USD per hour of the io1 run: gp2 is cheaper if it is <= 0."""
    break_even_slowdown: float


def choose_disk(
    instance_price: float,
    slowdown: float,
    size_gb: float,
    iops: float,
    gp2_price: float,
    io1_price: float,
    iops_price: float,
) -> DiskChoice:
    """Compare the cost of a run on gp2 and on io1.

    `slowdown` is the run time on gp2 over that on io1. `instance_price` is per hour, and the disk
    prices are per month.
    """
    gp2_hourly_price, alpha = size_gb * gp2_price / _HOURS_PER_MONTH, io1_price / gp2_price
    beta = iops * iops_price / _HOURS_PER_MONTH
    margin = (slowdown - 1) * instance_price + (slowdown - alpha) * gp2_hourly_price - beta
    break_even = (instance_price + alpha * gp2_hourly_price + beta) / (
        instance_price + gp2_hourly_price
    )
    return DiskChoice("gp2" if margin <= 0 else "io1", margin, break_even)
