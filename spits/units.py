"""Parses and formats durations, sizes and counts."""

import re

from spits.errors import UsageError

_SECONDS_BY_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_TERM = r"(\d+\.?\d*|\.\d+)\s*(ms|s|m|h|d)\s*"


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as `90s`, `5m`, `2h` or `1h30m`."""
    normalized = text.strip().lower()
    if not re.fullmatch(f"(?:{_DURATION_TERM})+", normalized):
        raise UsageError(f'"{text}" is not a duration. Write it with a unit, as 90s, 5m, 2h or 3d.')
    return sum(
        float(number) * _SECONDS_BY_UNIT[unit]
        for number, unit in re.findall(_DURATION_TERM, normalized)
    )


def parse_size(text: str) -> int:
    """Return the bytes in a size such as `500MB`, `4G` or `1.5GiB`."""
    if not (match := re.fullmatch(r"(\d+\.?\d*)\s*([kmgt])(i?)b?", text.strip().lower())):
        raise UsageError(f'"{text}" is not a size. Write it with a unit, as 500MB or 4GiB.')
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


def format_duration(seconds: float) -> str:
    """Format a duration with its two largest units, in a form that `parse_duration` reads."""
    if seconds < 59.95:
        return f"{round(seconds, 3):.3g}s"
    minutes, remaining_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{remaining_seconds:02}s"


def format_quantity(value: float) -> str:
    """Format `value` with three significant digits and an SI prefix, such as `4.21G`."""
    for prefix in ("", "k", "M", "G", "T", "P"):
        if abs(value) < 999.5:
            return f"{value:.3g}{prefix}"
        value /= 1000
    return f"{value:.3g}E"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
