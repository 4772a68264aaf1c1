"""Half widths of 95% Student's t confidence intervals, for the simulators.

NumPy and SciPy are optional and slow to import, so the functions import them.
"""

import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray


def compute_half_width(values: Sequence[float]) -> float | None:
    """Return the half width for the mean of `values`, or None if there are fewer than two."""
    if len(values) < 2:
        return None
    standard_error = statistics.stdev(values) / math.sqrt(len(values))
    return _get_critical_value(len(values)) * standard_error


def compute_half_widths(values: ArrayLike) -> NDArray[np.float64]:
    """Return the half widths for the means over axis 0, or NaN if it has fewer than two rows.

    NumPy's rounding can make a result differ from `compute_half_width` in the last bits.
    """
    import numpy as np

    rows = np.asarray(values, np.float64)
    if len(rows) < 2:
        return np.full(rows.shape[1:], np.nan)
    standard_errors = rows.std(axis=0, ddof=1) / math.sqrt(len(rows))
    return np.asarray(_get_critical_value(len(rows)) * standard_errors)


def _get_critical_value(sample_size: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(sample_size - 1, 0.975))
