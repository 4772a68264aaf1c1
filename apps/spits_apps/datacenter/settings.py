"""Builds the scenarios to simulate from a settings file, a workload and command-line overrides."""

import contextlib
import dataclasses
import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import spits
from spits.decoding import add_file_location, decode, load_toml
from spits.errors import InvalidSettingError, UsageError
from spits.units import format_duration
from spits_apps.datacenter.load_config import DatacenterLoadConfig, validate_load
from spits_apps.datacenter.model import (
    MODELS_BY_NAME,
    DatacenterModelConfig,
    DurationSeconds,
    make_duration_parser,
)
from spits_apps.datacenter.workload import (
    TRACE_START_SECONDS,
    WorkloadMetadata,
    get_interval_boundaries,
    verify_workload,
)

Overrides = Mapping[str, Any]
"""Values by dotted key, such as `model.latency`."""

BUILT_IN_SETTINGS_PATH = Path(__file__).with_name("cluster.toml")
_MAX_SWEEP_POINTS = 10_000
_DEFAULT_DURATION_SECONDS = 14 * 3600.0


@dataclass(frozen=True)
class DatacenterSettingsFile:
    """The top-level keys of a settings file."""

    until: Annotated[float, make_duration_parser(1)] | None = None
    warm_up: DurationSeconds | None = None
    defaults: Literal["fitted", "thesis"] | None = None
    model: DatacenterModelConfig | None = None
    load: DatacenterLoadConfig | None = None


@dataclass(frozen=True)
class DatacenterScenario:
    """The resolved settings of one simulation. Start and end times are in trace time."""

    model: DatacenterModelConfig
    load: DatacenterLoadConfig | None
    """None to simulate the tasks and machines of a prepared workload."""
    warm_up_seconds: float | None
    end_seconds: float
    trace_end_seconds: float | None
    """None if `load` is set."""

    @property
    def measurement_start_seconds(self) -> float:
        return TRACE_START_SECONDS + (self.warm_up_seconds or 0)


def resolve_source(
    source: Path | None, config_path: Path | None, override_sets: Sequence[Overrides]
) -> tuple[spits.Input | None, list[DatacenterScenario]]:
    """Return the workload directory, if any, and a scenario for each of `override_sets`.

    `source` is a workload directory, a settings file, or None.
    """
    if source and not source.exists():
        raise UsageError(f"{source} does not exist. Pass a workload directory or a settings file.")
    if source and source.is_dir():
        metadata = verify_workload(source)
        table = load_toml(config_path) if config_path else {}
        if any("load" in _apply_overrides(table, overrides) for overrides in override_sets):
            raise UsageError(
                f"Pass either the workload {source} or settings with a load, not both."
            )
        return spits.Input(source), read_scenarios(metadata, config_path, override_sets)
    if source and config_path:
        raise UsageError(
            f"{source} is not a workload directory, and --config {config_path} already provides "
            "the settings. Pass only one settings file."
        )
    if source and not load_toml(source):
        raise UsageError(f"{source} has no settings. Omit it to run the built-in cluster.")
    return None, read_scenarios(None, source or config_path, override_sets)


def read_scenarios(
    metadata: WorkloadMetadata | None, config_path: Path | None, override_sets: Sequence[Overrides]
) -> list[DatacenterScenario]:
    """Return a scenario for each of `override_sets`.

    With no workload `metadata` and no load in the settings, the built-in load is used.
    """
    table = load_toml(config_path) if config_path else {}
    if metadata is None and "load" not in table:
        table = load_toml(BUILT_IN_SETTINGS_PATH) | table
    scenarios = []
    for overrides in override_sets:
        with _add_error_source(config_path, overrides):
            scenarios.append(_build_scenario(_apply_overrides(table, overrides), metadata))
    return scenarios


def parse_sweep_points(vary_arguments: Sequence[str]) -> list[dict[str, Any]]:
    """Return the Cartesian product of `--vary` arguments such as `model.latency=0s,1s`."""
    model_keys = {field.name for field in dataclasses.fields(DatacenterModelConfig)}
    values_by_key: dict[str, list[Any]] = {}
    for argument in vary_arguments:
        key, _, values_text = (part.strip() for part in argument.partition("="))
        if key in model_keys:
            raise UsageError(f"--vary {argument}: write the key in full, as model.{key}.")
        if key in values_by_key:
            raise UsageError(f"--vary names {key} twice.")
        try:
            values = tomllib.loads(f"values = [{values_text}]")["values"]
        except tomllib.TOMLDecodeError:
            values = [value.strip() for value in values_text.split(",")]
        if not values:
            raise UsageError(
                f"--vary {argument}: expected a key and its values, such as model.latency=0s,1s."
            )
        values_by_key[key] = values
    point_count = math.prod(map(len, values_by_key.values()))
    if point_count > _MAX_SWEEP_POINTS:
        raise UsageError(
            f"A sweep may have at most {_MAX_SWEEP_POINTS:,} combinations; --vary gives "
            f"{point_count:,}."
        )
    combinations = itertools.product(*values_by_key.values())
    return [dict(zip(values_by_key, values, strict=True)) for values in combinations]


def _apply_overrides(table: Any, overrides: Overrides) -> dict[str, Any]:
    """Return a copy of `table` with `overrides` applied. A non-table value counts as empty."""
    result = dict(table) if isinstance(table, dict) else {}
    for dotted_key, value in overrides.items():
        key, _, nested_key = dotted_key.partition(".")
        if nested_key:
            result[key] = _apply_overrides(result.get(key), {nested_key: value})
        else:
            result[key] = value
    return result


@contextlib.contextmanager
def _add_error_source(config_path: Path | None, overrides: Overrides) -> Iterator[None]:
    """Add `overrides` to a settings error, and the file's line unless that key is overridden."""
    try:
        yield
    except InvalidSettingError as error:
        overrides_text = ", ".join(f"{key}={value}" for key, value in overrides.items())
        is_overridden = any(_is_same_branch(key.split("."), error.key) for key in overrides)
        if is_overridden or config_path is None:
            prefix = f"With {overrides_text}" if overrides else "settings"
            raise UsageError(f"{prefix}: {error}") from None
        with add_file_location(config_path):
            message = f"with {overrides_text}, {error}" if overrides else str(error)
            raise InvalidSettingError(message, *error.key, toml_advice=error.toml_advice) from None


def _is_same_branch(first_path: Sequence[object], second_path: Sequence[object]) -> bool:
    """Return True if either key path is a prefix of the other."""
    return all(first == second for first, second in zip(first_path, second_path, strict=False))


def _build_scenario(table: dict[str, Any], metadata: WorkloadMetadata | None) -> DatacenterScenario:
    settings = decode(DatacenterSettingsFile, table)
    if metadata and not settings.until:
        end_seconds = metadata.end_seconds
    else:
        requested_end = TRACE_START_SECONDS + (settings.until or _DEFAULT_DURATION_SECONDS)
        end_seconds = float(get_interval_boundaries(requested_end)[-1])
    if settings.warm_up and TRACE_START_SECONDS + settings.warm_up >= end_seconds:
        duration = format_duration(max(end_seconds - TRACE_START_SECONDS, 0))
        raise InvalidSettingError(
            f"the warm-up must be shorter than the run ({duration}).", "warm_up"
        )
    if settings.load:
        validate_load(settings.load, end_seconds)

    trace_metadata = None if settings.load else metadata
    # The fitted model compensates for a missing usage table. With one, it would starve the tasks.
    default_model_name = "thesis" if trace_metadata and trace_metadata.has_usage else "fitted"
    base_model = MODELS_BY_NAME[settings.defaults or default_model_name]
    explicit_values = {name: getattr(settings.model, name) for name in table.get("model", {})}
    return DatacenterScenario(
        model=dataclasses.replace(base_model, **explicit_values),
        load=settings.load,
        warm_up_seconds=settings.warm_up,
        end_seconds=end_seconds,
        trace_end_seconds=trace_metadata.end_seconds if trace_metadata else None,
    )
