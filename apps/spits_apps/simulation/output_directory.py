"""Writes the directory of `--output`: a report's JSON document, tables and charts."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from polars import DataFrame

OutputFiles = Mapping[str, "DataFrame | Figure"]
"""Tables and charts by file name."""


def write_output_directory(
    directory: Path, command: str, document: dict[str, Any], files: OutputFiles
) -> None:
    """Write `document` as `COMMAND.json`, tables as CSV and charts as PNG."""
    document_name = f"{command}.json"
    (directory / document_name).write_text(json.dumps(document, allow_nan=False) + "\n")
    for name, content in files.items():
        _write_file(content, directory / name)
    print(f"Wrote {', '.join([document_name, *files])} in {directory}", file=sys.stderr)


def _write_file(content: DataFrame | Figure, path: Path) -> None:
    from matplotlib.figure import Figure

    if isinstance(content, Figure):
        from spits_apps.simulation.charts import save_png

        save_png(content, path)
    else:
        from polars import selectors

        content.with_columns(selectors.float().round(4)).write_csv(path)
