"""Publishes and reads the instances' CloudWatch metrics, whose names are a documented contract."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from itertools import batched
from typing import Any

from spits_optimizer.model import JobProgress, JobState
from spits_optimizer.provider import InstanceHeartbeat, ProviderError
from spits_optimizer.providers.aws.clients import AwsClient, paginate_items, translate_aws_errors

NAMESPACE = "SPITS"

_JOB_STATES: tuple[JobState, ...] = ("running", "saving", "done", "failed")
"""The value of the metric JobState is an index into this."""
_WORKER_STATISTICS = {
    "Working": "Maximum",
    "RateMean": "Average",
    "RateStddev": "Average",
    "Busy": "Maximum",
}
_HEAD_STATISTICS = {
    "JobState": "Maximum",
    "TasksDone": "Maximum",
    "TasksTotal": "Maximum",
    "Units": "Maximum",
    "SecondsLeft": "Average",
    "TaskSeconds": "Average",
    "TasksRunning": "Minimum",
}
_MAX_QUERIES_PER_CALL = 500
_PERIOD_SECONDS = 60
_LOOKBACK_SECONDS = 600
_MAX_METRIC_VALUE = 2.0**360

_LatestDatapoints = dict[str, tuple[float, float]]
"""The time and value of the latest datapoint, by metric name."""


class CloudWatchMetrics:
    """The `MetricsSource` of a run on AWS, and the methods with which its instances publish."""

    def __init__(self, cloudwatch: AwsClient, run_name: str) -> None:
        self._cloudwatch = cloudwatch
        self._run_name = run_name

    def publish_heartbeat(
        self, instance_id: str, heartbeat: InstanceHeartbeat, units_per_dollar: float | None
    ) -> None:
        values = {
            "Working": float(not heartbeat.stopped),
            "RateMean": heartbeat.rate_mean,
            "RateStddev": heartbeat.rate_stddev,
            "Busy": heartbeat.busy_fraction,
            "UnitsPerDollar": units_per_dollar,
        }
        self._put_metrics(instance_id, heartbeat.time, values)

    def publish_progress(self, head_id: str, progress: JobProgress) -> None:
        values = {
            "JobState": _JOB_STATES.index(progress.state),
            "TasksDone": progress.completed_tasks,
            "TasksTotal": progress.total_tasks,
            "Units": progress.units,
            "SecondsLeft": progress.seconds_left,
            "TaskSeconds": progress.task_seconds,
            "TasksRunning": progress.running_tasks,
        }
        self._put_metrics(head_id, progress.time, values)

    def get_heartbeats(
        self, instance_ids: Collection[str], now: float
    ) -> dict[str, InstanceHeartbeat]:
        heartbeats = {}
        latest = self._get_latest_datapoints(instance_ids, _WORKER_STATISTICS, now)
        for instance_id, datapoints in latest.items():
            if "Working" in datapoints:
                time, is_working = datapoints["Working"]
                values = _get_current_values(datapoints, time)
                heartbeats[instance_id] = InstanceHeartbeat(
                    time=time,
                    stopped=not is_working,
                    rate_mean=values.get("RateMean"),
                    rate_stddev=values.get("RateStddev"),
                    busy_fraction=values.get("Busy"),
                )
        return heartbeats

    def get_progress(self, head_id: str, now: float) -> JobProgress | None:
        datapoints = self._get_latest_datapoints([head_id], _HEAD_STATISTICS, now)[head_id]
        if "JobState" not in datapoints:
            return None
        time, state_index = datapoints["JobState"]
        is_known_state = state_index in range(len(_JOB_STATES))
        values = _get_current_values(datapoints, time)
        return JobProgress(
            state=_JOB_STATES[int(state_index)] if is_known_state else "running",
            completed_tasks=values.get("TasksDone") or 0,
            total_tasks=values.get("TasksTotal"),
            units=values.get("Units") or 0,
            seconds_left=values.get("SecondsLeft"),
            task_seconds=values.get("TaskSeconds"),
            time=time,
            running_tasks=values.get("TasksRunning"),
        )

    def _put_metrics(
        self, instance_id: str, time: float, values: Mapping[str, float | None]
    ) -> None:
        timestamp = datetime.fromtimestamp(time, UTC)
        metric_data = [
            {
                "Dimensions": self._build_dimensions(instance_id),
                "MetricName": name,
                "Timestamp": timestamp,
                "Value": value,
            }
            for name, value in values.items()
            # CloudWatch rejects the whole call if one value is NaN, infinite or too large.
            if value is not None and math.isfinite(value) and abs(value) < _MAX_METRIC_VALUE
        ]
        with translate_aws_errors("cloudwatch:PutMetricData"):
            self._cloudwatch.put_metric_data(Namespace=NAMESPACE, MetricData=metric_data)

    def _get_latest_datapoints(
        self, instance_ids: Collection[str], statistics: Mapping[str, str], now: float
    ) -> dict[str, _LatestDatapoints]:
        """Read the metrics named in `statistics`, and return them by instance id."""
        series = [(instance_id, name) for instance_id in instance_ids for name in statistics]
        queries = [
            self._build_query(f"q{index}", instance_id, name, statistics[name])
            for index, (instance_id, name) in enumerate(series)
        ]
        period_start = now // _PERIOD_SECONDS * _PERIOD_SECONDS
        latest: dict[str, _LatestDatapoints] = defaultdict(dict)
        status_codes = {}
        with translate_aws_errors("cloudwatch:GetMetricData"):
            for batch in batched(queries, _MAX_QUERIES_PER_CALL, strict=False):
                for result in paginate_items(
                    self._cloudwatch,
                    "get_metric_data",
                    "MetricDataResults",
                    MetricDataQueries=batch,
                    StartTime=datetime.fromtimestamp(period_start - _LOOKBACK_SECONDS, UTC),
                    EndTime=datetime.fromtimestamp(period_start + _PERIOD_SECONDS, UTC),
                ):
                    instance_id, name = series[int(result["Id"][1:])]
                    # A later page may replace a failure with a success.
                    status_codes[instance_id, name] = result.get("StatusCode")
                    times = (timestamp.timestamp() for timestamp in result.get("Timestamps", ()))
                    for datapoint in zip(times, result.get("Values", ()), strict=True):
                        previous = latest[instance_id].get(name, datapoint)
                        latest[instance_id][name] = max(datapoint, previous)
        # These arrive with HTTP 200. If read as missing data, they could cause a termination.
        if failures := {"InternalError", "Forbidden"}.intersection(status_codes.values()):
            raise ProviderError(f"cloudwatch:GetMetricData failed in part, with {min(failures)}.")
        return latest

    def _build_query(
        self, query_id: str, instance_id: str, metric_name: str, statistic: str
    ) -> dict[str, Any]:
        metric = {
            "Namespace": NAMESPACE,
            "MetricName": metric_name,
            "Dimensions": self._build_dimensions(instance_id),
        }
        return {
            "Id": query_id,
            "MetricStat": {"Metric": metric, "Period": _PERIOD_SECONDS, "Stat": statistic},
        }

    def _build_dimensions(self, instance_id: str) -> list[dict[str, Any]]:
        return [
            {"Name": "Run", "Value": self._run_name},
            {"Name": "InstanceId", "Value": instance_id},
        ]


def _get_current_values(datapoints: _LatestDatapoints, report_time: float) -> dict[str, float]:
    """Omit negative values, and stale ones that the report at `report_time` no longer includes."""
    return {
        name: value
        for name, (time, value) in datapoints.items()
        if time >= report_time - _PERIOD_SECONDS and value >= 0
    }
