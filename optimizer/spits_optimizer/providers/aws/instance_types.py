"""EC2's rules for instance type names, quotas and billing, and the CoreMark score of each family.

This module makes no API calls and has no dependencies, so that the policies can import it.
"""

import functools
import math
import re
from typing import NamedTuple

MINIMUM_BILLED_SECONDS = 60.0
PREEMPTION_NOTICE_SECONDS = 120.0
"""From a spot interruption warning until EC2 terminates the instance."""
FREE_INTERRUPTION_SECONDS = 3600.0
"""EC2 does not bill a spot instance that it interrupts within its first hour."""

STANDARD_SPOT_QUOTA_CODE = "L-34B43A08"
"""The Service Quotas code of the spot vCPU quota that the standard instance families share."""

# Thousands of CoreMark iterations a second per vCPU: each family's median over its sizes up to
# 24xlarge. From the measurements of ec2instances.info (Vantage, MIT licence).
_COREMARK_TABLE = """
a1=11.9 c1=12.0 c3=14.9 c4=16.8 c5=16.4 c5a=18.3 c5d=16.1 c5n=16.1 c6a=20.8 c6g=19.9 c6gd=19.5
c6gn=19.6 c6i=17.1 c6in=17.0 c7a=32.2 c7g=25.2 c7gd=25.2 c7i=23.2 c7i-flex=22.1 c8a=42.6 c8g=30.5
c8gb=30.1 c8gn=29.6 c8i=23.7 c8i-flex=23.9 c8ine=24.5 c9g=36.0 c9gd=36.0 d2=14.6 d3=14.4 d3en=14.8
dl1=16.6 dl2q=13.5 f2=20.0 g4ad=18.9 g4dn=14.4 g5=18.6 g5g=19.7 g6=21.0 g6e=21.1 g6f=21.8 g7=33.4
g7e=25.0 gr6=20.3 gr6f=20.7 h1=17.1 hpc7a=33.5 hpc7g=25.4 i2=15.9 i3=13.3 i3en=14.7 i4g=19.6
i4i=17.2 i7i=21.9 i7ie=23.5 i8g=30.4 i8ge=30.1 im4gn=19.6 inf1=16.2 inf2=19.9 is4gen=19.8 m1=12.2
m2=14.2 m3=14.6 m4=14.6 m5=14.5 m5a=12.9 m5ad=12.9 m5d=14.3 m5zn=20.6 m6a=20.8 m6g=19.4 m6gd=19.2
m6i=16.7 m6id=17.1 m6idn=17.2 m6in=17.1 m7a=32.2 m7g=25.6 m7gd=25.6 m7i=21.9 m7i-flex=20.5
m8a=44.1 m8g=30.3 m8gb=30.4 m8gn=30.4 m8i=23.9 m8i-flex=23.4 m8ib=24.1 m8idb=23.9 m8idn=23.7
m8in=23.5 m8ine=24.1 m9g=36.4 m9gd=36.0 p3dn=13.8 p4d=16.6 p4de=16.2 r3=15.0 r4=14.6 r5=14.1
r5a=13.1 r5ad=12.9 r5d=14.5 r5n=14.2 r6a=20.3 r6g=19.7 r6gd=19.4 r6i=17.1 r7a=32.1 r7g=25.7
r7gd=25.3 r7i=23.4 r8a=46.7 r8g=30.1 r8i=23.7 r8i-flex=23.8 r8ib=24.1 r8idb=23.7 r8idn=23.9
r8in=24.3 t2=19.7 t3=13.8 t3a=13.0 t4g=19.0 trn1=18.0 vt1=13.0 x1=17.9 x1e=17.3 x2gd=19.8
x2idn=17.3 x2iedn=17.0 x2iezn=20.5 x8aedz=51.1 x8g=30.2 x8i=24.0 z1d=18.4
"""
COREMARK_BY_FAMILY = {
    family: float(score) for family, score in (pair.split("=") for pair in _COREMARK_TABLE.split())
}
_TYPICAL_COREMARK = 20.0


class FamilyFeatures(NamedTuple):
    family: str
    processor: str
    """Common to the families of one generation and CPU vendor, such as c6i, m6i and r6id."""
    cpu_vendor: str
    log_coremark: float
    """The logarithm of the family's CoreMark score over a typical score."""
    is_unknown_family: bool


def counts_toward_quota(instance_type: str) -> bool:
    """Return True for the standard families. Accelerated and other ones have separate quotas."""
    is_exception = instance_type.startswith(("dl", "hpc", "inf", "mac", "trn"))
    return instance_type[:1] in "acdhimrtz" and not is_exception


def get_spot_quota_group(instance_type: str) -> str | None:
    """Return the quota code of `instance_type`, or None if SPITS does not read its quota."""
    return STANDARD_SPOT_QUOTA_CODE if counts_toward_quota(instance_type) else None


def infer_architecture(instance_type: str) -> str:
    """Infer the CPU architecture from the name: a `g` after the generation means Graviton."""
    return "arm64" if re.match(r"a1\.|[a-z]+\d+g", instance_type) else "x86_64"


def infer_vcpus(instance_type: str) -> int | None:
    """Infer the vCPU count from a size such as `.4xlarge`. It is inexact for a few old types."""
    match = re.fullmatch(r".+\.(?:large|([1-9]\d{0,3})?(x)large)", instance_type)
    if not match:
        return None
    multiplier, has_x = match.groups()
    return 4 * int(multiplier or 1) if has_x else 2


@functools.lru_cache(maxsize=4096)
def get_family_features(instance_type: str) -> FamilyFeatures:
    """Return the features that predict the speed of `instance_type`.

    An unknown family gets the highest score of its CPU vendor's nearest generation.
    """
    family = instance_type.partition(".")[0]
    generation, cpu_vendor = _parse_family(family)
    score = COREMARK_BY_FAMILY.get(family)
    if score is None and generation:
        related_scores = []
        for other_family, other_score in COREMARK_BY_FAMILY.items():
            other_generation, other_vendor = _parse_family(other_family)
            if other_generation and other_vendor == cpu_vendor:
                related_scores.append((-abs(other_generation - generation), other_score))
        _, score = max(related_scores)
    return FamilyFeatures(
        family=family,
        processor=f"{generation}{cpu_vendor}" if generation else family,
        cpu_vendor=cpu_vendor,
        log_coremark=math.log((score or _TYPICAL_COREMARK) / _TYPICAL_COREMARK),
        is_unknown_family=family not in COREMARK_BY_FAMILY,
    )


def _parse_family(family: str) -> tuple[int, str]:
    """Return the generation and the CPU vendor: `a` for AMD, `g` for Graviton, `i` for Intel.

    Only the c, m and r series number their generations consistently; the others get generation 0.
    """
    match = re.fullmatch(r"([a-z]+)(\d{1,2})([ag]?)[a-z0-9-]*", family)
    if not match:
        return 0, family
    series, generation, vendor_letter = match.groups()
    return int(generation) if series in ("c", "m", "r") else 0, vendor_letter or "i"
