"""Draws the report's charts. Each `draw_` function returns an SVG image as a data URI."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from spits.chart_style import (
    BLUE,
    ORANGE,
    SERIES_COLORS,
    TEXT_COLOR,
    apply_axes_style,
    escape_mathtext,
)
from spits.units import format_quantity
from spits_optimizer.report.history import InstanceLifetime, TypeMeasurement
from spits_optimizer.simulator.oracle import get_pareto_front

_MAX_LABELLED_INSTANCES = 45
_MAX_LABELLED_POINTS = 16
_MAX_LEGEND_TYPES = 20

ColorsByType = Mapping[str, str]


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    image: str


def assign_colors(instance_types: Sequence[str]) -> ColorsByType:
    """Assign saturated colors to the first types, and grey to those beyond the palette."""
    palette = [to_hex(colormaps["tab20"](index)) for index in (*range(0, 20, 2), *range(1, 20, 2))]
    return {
        instance_type: palette[index] if index < len(palette) else "#cbd2d9"
        for index, instance_type in enumerate(dict.fromkeys(instance_types))
    }


def draw_cost_chart(
    elapsed_seconds: Sequence[float], total_costs: Sequence[float], hourly_costs: Sequence[float]
) -> str:
    axes, (unit, unit_seconds) = _create_axes(3.2), _select_time_unit(max(elapsed_seconds))
    times = [seconds / unit_seconds for seconds in elapsed_seconds]
    axes.plot(times, total_costs, color=BLUE, linewidth=2, marker="o" if len(times) < 3 else "")
    axes.set(xlabel=unit, ylim=(0, None), xlim=(0, None))
    axes.set_ylabel("spent, USD", color=BLUE)
    hourly_axes = axes.twinx()
    hourly_axes.step(times, hourly_costs, where="post", color=ORANGE, linewidth=1)
    hourly_axes.set_ylim(bottom=0)
    hourly_axes.set_ylabel("USD per hour", color=ORANGE)
    hourly_axes.spines["top"].set_visible(False)
    return _encode_svg_uri(axes)


def draw_lifetime_chart(
    lifetimes: Sequence[InstanceLifetime], start_time: float, end_time: float, colors: ColorsByType
) -> str:
    axes, (unit, unit_seconds) = (
        _create_axes(min(7.5, 1.6 + 0.17 * len(lifetimes))),
        _select_time_unit(end_time - start_time),
    )
    rows, line_width = range(len(lifetimes)), max(0.3, min(8.0, 330 / len(lifetimes)))
    row_colors = [colors[lifetime.type] for lifetime in lifetimes]
    end_offsets = [
        ((lifetime.ended_at or end_time) - start_time) / unit_seconds for lifetime in lifetimes
    ]
    launch_offsets = [(lifetime.launched_at - start_time) / unit_seconds for lifetime in lifetimes]
    working_offsets = [
        ((lifetime.working_at or lifetime.ended_at or end_time) - start_time) / unit_seconds
        for lifetime in lifetimes
    ]
    axes.hlines(
        rows, launch_offsets, working_offsets, colors=row_colors, linewidth=line_width, alpha=0.35
    )
    axes.hlines(rows, working_offsets, end_offsets, colors=row_colors, linewidth=line_width)
    interrupted_rows = [row for row in rows if lifetimes[row].was_interrupted]
    axes.plot(
        [end_offsets[row] for row in interrupted_rows],
        interrupted_rows,
        "x",
        color=TEXT_COLOR,
        markersize=max(2, line_width * 0.8),
    )
    axes.set(xlabel=unit, xlim=(0, None), ylim=(len(lifetimes) - 0.3, -0.7))
    axes.grid(False, axis="y")
    if len(lifetimes) <= _MAX_LABELLED_INSTANCES:
        axes.set_yticks(rows, [_format_label(lifetime.type) for lifetime in lifetimes], fontsize=8)
    else:
        legend_types = list(colors)[:_MAX_LEGEND_TYPES]
        legend_handles = [
            Line2D([], [], color=colors[instance_type], linewidth=5)
            for instance_type in legend_types
        ]
        axes.legend(
            legend_handles,
            map(_format_label, legend_types),
            fontsize=8,
            frameon=False,
            bbox_to_anchor=(1, 1),
            loc="upper left",
        )
        axes.set_ylabel("instances, in order of launch")
    return _encode_svg_uri(axes)


def draw_units_per_dollar_chart(
    measurements: Sequence[TypeMeasurement], colors: ColorsByType
) -> str:
    axes = _create_axes(1.1 + 0.22 * len(measurements))
    values = [measurement.units_per_dollar for measurement in measurements]
    bars = axes.barh(
        range(len(measurements)),
        values,
        color=[colors[measurement.type] for measurement in measurements],
    )
    axes.bar_label(bars, list(map(format_quantity, values)), padding=3, fontsize=8)
    axes.set_yticks(
        range(len(measurements)),
        [_format_label(measurement.type) for measurement in measurements],
        fontsize=8,
    )
    axes.set(xlabel="units per dollar", ylim=(len(measurements) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(lambda value, _: format_quantity(value))
    axes.grid(False, axis="y")
    return _encode_svg_uri(axes)


def draw_pareto_chart(series: Mapping[str, Sequence[tuple[str, float, float]]]) -> str:
    """Draw each series of (label, seconds, cost) points with its Pareto front."""
    axes = _create_axes(4.6)
    unit, unit_seconds = _select_time_unit(
        min(seconds for points in series.values() for _, seconds, _ in points) * 4
    )
    for (name, points), color in zip(series.items(), SERIES_COLORS, strict=False):
        front = get_pareto_front((seconds, cost) for _, seconds, cost in points)
        axes.plot(
            [seconds / unit_seconds for seconds, _ in front],
            [cost for _, cost in front],
            color=color,
            label=name,
        )
        for label, seconds, cost in points:
            is_on_front = (seconds, cost) in front
            axes.plot(
                seconds / unit_seconds, cost, "o", color=color, alpha=1 if is_on_front else 0.35
            )
            if is_on_front or sum(map(len, series.values())) <= _MAX_LABELLED_POINTS:
                axes.annotate(
                    _format_label(label),
                    (seconds / unit_seconds, cost),
                    xytext=(0, -13 if is_on_front else 5),
                    ha="center",
                    textcoords="offset points",
                    fontsize=8 if is_on_front else 7,
                    color=TEXT_COLOR if is_on_front else "#7b8794",
                    weight="bold" if is_on_front else "normal",
                )
    axes.set(xlabel=unit, ylabel="USD", xscale="log", yscale="log")
    axes.margins(0.1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_locator(ticker.NullLocator())
    if len(series) > 1:
        axes.legend(frameon=False)
    return _encode_svg_uri(axes)


def draw_interval_chart(
    labels: Sequence[str], columns: Mapping[str, Sequence[tuple[float, float]]]
) -> str:
    """Draw one panel per entry of `columns`, which has a (mean, half-width) pair per label."""
    figure = Figure((9, 1.1 + 0.21 * len(labels)), layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for axes, (name, values), color in zip(panels, columns.items(), SERIES_COLORS, strict=False):
        means, half_widths = zip(*values, strict=True)
        _apply_style(axes).errorbar(
            means, range(len(labels)), xerr=half_widths, fmt="o", color=color, ms=4
        )
        axes.set(xlabel=name, ylim=(len(labels) - 0.4, -0.6))
    panels[0].set_yticks(range(len(labels)), labels, fontsize=8)
    return _encode_svg_uri(panels[0])


def _create_axes(height_inches: float) -> Axes:
    return _apply_style(Figure((9, height_inches), layout="constrained").add_subplot())


def _apply_style(axes: Axes) -> Axes:
    return apply_axes_style(axes, color="#e4e7eb")


def _select_time_unit(seconds: float) -> tuple[str, float]:
    """Return the name and the length in seconds of a unit for an axis that spans `seconds`."""
    return ("minutes", 60) if seconds <= 3 * 3600 else ("hours", 3600)


def _format_label(text: str) -> str:
    return escape_mathtext(text[:40])


def _encode_svg_uri(axes: Axes) -> str:
    figure = axes.get_figure(root=True)
    assert figure
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
