"""A PNG plot of the sections, side by side."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spits_apps.ncrs.types import Float32Array, Float64Array, Int64Array

_TITLES_AND_COLOUR_MAPS = {
    "stack": ("Stack", "gray_r"),
    "coherence": ("Coherence", "magma"),
    "velocity": ("Stacking velocity (m/s)", "turbo"),
    "angle": ("Emergence angle (degrees)", "coolwarm"),
    "curvature": ("Curvature (1/km)", "PuOr_r"),
}
_OPAQUE_SECTIONS = ("stack", "coherence")


def plot_sections(
    path: Path,
    sections: Mapping[str, Float32Array],
    positions: Float64Array,
    times: Float64Array,
    position_label: str,
) -> None:
    """Save a PNG to `path`, fading the parameters where low coherence makes them meaningless."""
    coherence = sections["coherence"]
    low_coherence, high_coherence = 0.0, 1.0
    if coherence.any():
        low_coherence, high_coherence = np.percentile(coherence[coherence > 0], [30, 98])
    low_coherence = min(low_coherence, high_coherence / 3)
    opacity = np.clip((coherence - low_coherence) / (0.7 * high_coherence - low_coherence), 0, 1)
    figure = Figure(figsize=(3 * len(sections) + 0.5, 5.5), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(sections), sharey=True)
    columns, grid = _resample_columns(positions)
    for axes, (name, section) in zip(panels, sections.items(), strict=True):
        values = section.astype(np.float64) * (1000 if name == "curvature" else 1)
        alpha = None if name in _OPAQUE_SECTIONS else opacity
        title, colour_map = _TITLES_AND_COLOUR_MAPS[name]
        axes.set_title(title, fontsize=11)
        if len(positions) == 1:
            _plot_single_trace(axes, values[0], times, None if alpha is None else alpha[0])
            continue
        min_value, max_value = _get_colour_range(
            name, values if alpha is None else values[alpha > 0.5]
        )
        image = axes.imshow(
            np.where(columns >= 0, values[columns].T, np.nan),
            alpha=None if alpha is None else alpha[columns].T,
            cmap=colour_map,
            vmin=min_value,
            vmax=max_value,
            aspect="auto",
            extent=(*_get_axis_extent(grid), *_get_axis_extent(times)[::-1]),
        )
        axes.set_xlabel(position_label)
        axes.locator_params(axis="x", nbins=4)
        figure.colorbar(image, ax=axes, location="bottom", pad=0.02).ax.locator_params(nbins=4)
    panels[0].set_ylim(*_get_axis_extent(times)[::-1])
    panels[0].set_ylabel("Time (s)")
    figure.savefig(path, format="png", metadata={"Software": None})


def _resample_columns(positions: Float64Array) -> tuple[Int64Array, Float64Array]:
    """Return the trace index of each image column (-1 in a gap), and the columns' positions."""
    step = np.median(np.diff(positions)) if len(positions) > 1 else 1
    column_count = round(min(np.ptp(positions) / max(step, 1e-6) + 1, 2 * len(positions)))
    grid = np.linspace(positions[0], positions[-1], column_count)
    nearest = np.searchsorted((positions[1:] + positions[:-1]) / 2, grid)
    return np.where(np.abs(positions[nearest] - grid) < 0.99 * step, nearest, -1), grid


def _plot_single_trace(
    axes: Axes, values: Float64Array, times: Float64Array, alpha: Float64Array | None
) -> None:
    if alpha is None:
        axes.plot(values, times, color="black", linewidth=0.6)
    else:
        colours = np.column_stack([np.zeros((len(alpha), 3)), alpha])[alpha > 0]
        axes.scatter(values[alpha > 0], times[alpha > 0], s=8, c=colours, linewidths=0)
    axes.grid(alpha=0.3)
    axes.locator_params(axis="x", nbins=5)


def _get_axis_extent(pixel_centres: Float64Array) -> tuple[float, float]:
    half_pixel = (
        np.ptp(pixel_centres) / (len(pixel_centres) - 1) / 2 if len(pixel_centres) > 1 else 0.001
    )
    return pixel_centres[0] - half_pixel, pixel_centres[-1] + half_pixel


def _get_colour_range(name: str, values: Float64Array) -> tuple[float, float]:
    if not values.any():
        return 0, 1
    if name == "coherence":
        return 0, values.max()
    if name == "velocity":
        min_value, max_value = np.percentile(values, [2, 98])
        return 0.98 * min_value, 1.02 * max_value
    max_magnitude = np.percentile(np.abs(values[values != 0]), 99.5 if name == "stack" else 95)
    return -max_magnitude, max_magnitude
