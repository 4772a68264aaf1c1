"""The only import of segyio, so that its absence is one UsageError, raised before any work.

Creating an NCRS job, unpickling one and starting the demo each import this module.
"""

from spits.packages import build_missing_package_error

try:
    import segyio
    from segyio import BinField, TraceField
except ModuleNotFoundError:
    raise build_missing_package_error("NCRS seismic imaging", "segyio") from None

__all__ = ["BinField", "TraceField", "segyio"]
