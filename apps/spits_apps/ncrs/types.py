"""NumPy array type aliases."""

import numpy as np
from numpy.typing import NDArray

Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]
Int64Array = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
PointArray = NDArray[np.complex128]
"""Map coordinates, as x + iy."""
