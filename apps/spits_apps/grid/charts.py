"""Charts of strategies and of clusters: one panel per metric, with 95% confidence intervals."""

from collections.abc import Mapping, Sequence

from matplotlib import ticker
from matplotlib.figure import Figure

from spits.chart_style import BLUE, ORANGE, TEXT_COLOR
from spits_apps.grid.model import Grid
from spits_apps.grid.reports import (
    METRIC_LABELS,
    SUMMARY_METRICS,
    find_busiest_clusters,
    format_estimate,
    format_title,
    rank_strategies,
)
from spits_apps.grid.results import StrategyResults
from spits_apps.simulation.charts import create_panels, escape_text
from spits_apps.simulation.estimates import IntervalEstimate

_LOG_SCALE_MIN_RATIO = 30
"""A panel uses a logarithmic axis if its largest mean exceeds its smallest by this factor."""


def plot_strategies(
    grid: Grid, results_by_strategy: Mapping[str, StrategyResults], sort_metric: str
) -> Figure:
    """Plot one row per strategy, in ascending order of `sort_metric`."""
    strategies = rank_strategies(results_by_strategy, sort_metric)
    metrics = list(SUMMARY_METRICS)
    if sort_metric not in metrics:
        metrics[0] = sort_metric
    rows = {name: results_by_strategy[name].estimate_overall_metrics() for name in strategies}
    title = format_title(grid, results_by_strategy[strategies[0]])
    return _plot_estimates(title, rows, metrics, highlighted_rows=("tuned", "combined"))


def plot_clusters(grid: Grid, strategy: str, results: StrategyResults) -> Figure:
    """Plot one row for each of the busiest clusters."""
    rows = {
        grid.clusters[index].name: results.estimate_cluster_metrics(index)
        for index in find_busiest_clusters(results)
    }
    subset_clause = "" if len(rows) == len(grid.clusters) else f", the busiest {len(rows)} clusters"
    title = f"{format_title(grid, results)} Strategy: {strategy}{subset_clause}."
    metrics = list(results.estimate_cluster_metrics(0))
    return _plot_estimates(title, rows, metrics, highlighted_rows=())


def _plot_estimates(
    title: str,
    rows: Mapping[str, Mapping[str, IntervalEstimate]],
    metrics: Sequence[str],
    highlighted_rows: Sequence[str],
) -> Figure:
    """Plot four `metrics`. `rows` maps a row's label to its estimates by metric name."""
    figure, all_axes = create_panels(title.replace("\n", " "), 2, 2, (5.5, 1 + 0.28 * len(rows)))
    for axes, metric in zip(all_axes, metrics, strict=True):
        estimates = {label: row[metric] for label, row in rows.items()}
        for row_index, (label, value) in enumerate(estimates.items()):
            if value.mean is not None:
                color = ORANGE if label in highlighted_rows else BLUE
                axes.errorbar(
                    value.mean, row_index, xerr=value.half_width, fmt="o", ms=4, color=color
                )
            axes.text(
                1.02,
                row_index,
                format_estimate(value),
                transform=axes.get_yaxis_transform(),
                va="center",
                size=8,
                color=TEXT_COLOR,
            )
        means = [value.mean for value in estimates.values() if value.mean is not None]
        if metric != "utilisation" and 0 < _LOG_SCALE_MIN_RATIO * min(means) < max(means):
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(ticker.LogLocator(numticks=6))
            axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
        else:
            axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
        axes.set_yticks(range(len(rows)), [escape_text(label[:28]) for label in rows])
        axes.set(xlabel=METRIC_LABELS[metric], ylim=(len(rows) - 0.5, -0.5))
    return figure
