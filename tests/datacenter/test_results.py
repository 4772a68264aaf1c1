"""Aggregation of replications into means, error metrics and charts."""

import polars as pl
import pytest

from spits_apps.datacenter import charts
from spits_apps.datacenter.results import ScenarioResults
from spits_apps.datacenter.validation import compute_series_errors
from spits_apps.simulation.estimates import IntervalEstimate


def test_half_widths_use_student_t_and_errors_are_relative_to_observed_mean():
    columns = dict.fromkeys(("running", "pending", "finish", "evict"), (1, 10, 3, 10, 5, 10))
    rows = pl.DataFrame({"replication": [0, 0, 1, 1, 2, 2], "t_end_s": [1, 2] * 3, **columns})
    results = ScenarioResults(rows)
    mean_series = results.compute_mean_series()
    assert mean_series["running"].to_list() == [3, 10]
    half_widths = results.compute_half_width_series()["running_ci"].to_list()
    assert half_widths == pytest.approx([4.3027 * 2 / 3**0.5, 0], 1e-4)
    observed_columns = {f"{name}_observed": pl.Series([4, 6]) for name in columns}
    error = compute_series_errors(mean_series.with_columns(**observed_columns))["evict"]
    assert (error.mean_error_share, error.max_error_share, error.ratio) == (0.5, 0.8, 1.3)


def test_sweep_chart_clips_error_bars_at_zero():
    metrics = {"wait_s": IntervalEstimate(2, 5)}
    figure = charts.plot_sweep([{"key": "1"}], [metrics], {"wait_s": "Wait"})
    assert figure.axes[0].collections[0].get_segments()[0][:, 0].tolist() == [0, 7]
