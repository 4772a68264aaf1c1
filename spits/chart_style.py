"""Colors and axes style of all Matplotlib charts. This module does not import Matplotlib."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TEXT_COLOR = "#1f2933"
BLUE = "#1667b1"
ORANGE = "#c2571a"
GREEN = "#2f855a"
GREY = "#9aa5b1"
SERIES_COLORS = (BLUE, ORANGE, GREEN)


def apply_axes_style(axes: Axes, **grid_style: Any) -> Axes:
    """Hide the top and right spines, draw a grid behind the data, and return `axes`."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(**grid_style)
    return axes


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, between which Matplotlib would parse `text` as a formula."""
    return text.replace("$", r"\$")
