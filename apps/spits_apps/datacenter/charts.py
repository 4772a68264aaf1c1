"""The charts of `run`, `validate` and `sweep`."""

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from spits.chart_style import BLUE, GREY, TEXT_COLOR
from spits_apps.datacenter.results import SERIES_LABELS, MetricEstimates, ScenarioResults
from spits_apps.datacenter.workload import TRACE_START_SECONDS
from spits_apps.simulation.charts import create_panels, escape_text

_MAX_SWEEP_POINTS = 60


def plot_series(
    results: ScenarioResults,
    measurement_start_seconds: float,
    joined_series: pl.DataFrame | None = None,
) -> Figure:
    """Plot the simulated time series, and the observed columns of `joined_series` if it is set."""
    title = "Simulated tasks: mean and 95% interval"
    figure, panels = create_panels(title, row_count=2, column_count=2, panel_size_inches=(5.5, 3))
    # The first row counts the events of preloading the cluster, so it is not plotted.
    means = results.compute_mean_series()[1:]
    half_widths = results.compute_half_width_series()[1:].fill_null(0)
    hours = (means["t_end_s"] - TRACE_START_SECONDS) / 3600
    warm_up_hours = (measurement_start_seconds - TRACE_START_SECONDS) / 3600
    for axes, (name, label) in zip(panels, SERIES_LABELS.items(), strict=True):
        mean, half_width = means[name], half_widths[f"{name}_ci"]
        if joined_series is not None:
            observed = joined_series[f"{name}_observed"][1:]
            axes.plot(hours, observed, color=TEXT_COLOR, lw=1, label="Observed")
        axes.plot(hours, mean, ".-" if len(hours) < 30 else "-", color=BLUE, label="Simulated")
        lower_bound, upper_bound = (mean - half_width).clip(0), mean + half_width
        axes.fill_between(hours, lower_bound, upper_bound, color=BLUE, alpha=0.2, lw=0)
        if warm_up_hours > 0:
            axes.axvspan(0, warm_up_hours, color=GREY, alpha=0.2, label="Not measured")
        axes.set(title=label, xlabel="Hours", xlim=(0, None))
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    return figure


def plot_waits(metrics: MetricEstimates) -> Figure:
    title = "Simulated mean wait, with 95% intervals"
    figure, (axes,) = create_panels(title, panel_size_inches=(5.5, 2))
    waits = [metrics["wait_constrained_s"], metrics["wait_unconstrained_s"]]
    means = [wait.mean or 0 for wait in waits]
    half_widths = [wait.half_width or 0 for wait in waits]
    bars = axes.barh(["With constraints", "Without"], means, xerr=half_widths, capsize=4)
    labels = ["none started" if wait.mean is None else f"{wait:,.1f}" for wait in waits]
    axes.bar_label(bars, labels, padding=6)
    axes.margins(x=0.4)
    axes.set(xlabel="Seconds", xlim=(0, None))
    return figure


def plot_sweep(
    points: list[dict[str, str]],
    point_metrics: list[MetricEstimates],
    metric_labels: dict[str, str],
) -> Figure:
    """Plot a panel for each of `metric_labels`, with a row for each of the first `points`."""
    title = f"Simulated means and 95% intervals, by {', '.join(points[0])}"
    if len(points) > _MAX_SWEEP_POINTS:
        title += f" (the first {_MAX_SWEEP_POINTS})"
    points, point_metrics = points[:_MAX_SWEEP_POINTS], point_metrics[:_MAX_SWEEP_POINTS]
    row_labels = [escape_text(", ".join(point.values())[:40]) for point in points]
    row_positions = np.arange(len(points))
    figure, panels = create_panels(
        title, column_count=len(metric_labels), panel_size_inches=(2.8, 1 + 0.25 * len(points))
    )
    for axes, (name, label) in zip(panels, metric_labels.items(), strict=True):
        means = np.array([metrics[name].mean for metrics in point_metrics], float)
        half_widths = np.array([metrics[name].half_width for metrics in point_metrics], float)
        # No metric is negative, so the left error bar stops at zero.
        error_bars = np.nan_to_num([np.minimum(half_widths, means), half_widths])
        axes.errorbar(means, row_positions, xerr=error_bars, fmt="o", capsize=3)
        axes.set_yticks(row_positions, row_labels if axes is panels[0] else [""] * len(points))
        axes.set(title=label, ylim=(len(points) - 0.5, -0.5))
        axes.locator_params(axis="x", nbins=4)
    return figure
