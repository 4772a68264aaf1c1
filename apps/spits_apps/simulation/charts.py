"""Figure layout and PNG output for the simulators' charts."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spits.chart_style import GREY, SERIES_COLORS, TEXT_COLOR, apply_axes_style, escape_mathtext

_TITLE_HEIGHT_INCHES = 0.4


def create_panels(
    title: str,
    row_count: int = 1,
    column_count: int = 1,
    panel_size_inches: tuple[float, float] = (4.5, 3.2),
) -> tuple[Figure, list[Axes]]:
    """Return a figure with a grid of panels, and the panels in row-major order."""
    panel_width, panel_height = panel_size_inches
    figure_size = (panel_width * column_count, panel_height * row_count + _TITLE_HEIGHT_INCHES)
    figure = Figure(figsize=figure_size, layout="constrained")
    figure.suptitle(escape_text(title), color=TEXT_COLOR, wrap=True)
    panels = list(figure.subplots(row_count, column_count, squeeze=False).flat)
    for axes in panels:
        axes.set_prop_cycle(color=[*SERIES_COLORS, TEXT_COLOR, GREY])
        apply_axes_style(axes, alpha=0.25)
    return figure, panels


def escape_text(text: str) -> str:
    """Make user input safe as a label: replace unprintable characters, and disable formulas."""
    return escape_mathtext("".join(char if char.isprintable() else "?" for char in text))


def save_png(figure: Figure, path: Path) -> None:
    """Save `figure` without the Matplotlib version, so that the file is reproducible."""
    figure.savefig(path, format="png", dpi=110, metadata={"Software": None})
