"""Builds a validated `Grid` from a grid file and an optional SWF log."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from spits.decoding import (
    KeyPath,
    add_file_location,
    format_key_path,
    format_suggestion,
    read_toml,
    resolve_setting_path,
)
from spits.errors import InvalidSettingError, UsageError
from spits_apps.grid.duration_distributions import SampleFileSettings, load_distribution
from spits_apps.grid.model import (
    MAX_NODES,
    FloatArray,
    Grid,
    GridCluster,
    ReliabilityConfig,
    SyntheticWorkload,
    WorkloadTrace,
    sample_widths,
)
from spits_apps.grid.settings import (
    MAX_CLUSTERS,
    MIN_POSITIVE_VALUE,
    ClusterDefaults,
    ClusterSettings,
    GridLoadSettings,
    GridSettings,
    LinkSettings,
    SiteSettings,
)
from spits_apps.grid.swf import read_swf_log
from spits_apps.simulation.distributions import (
    Distribution,
    create_constant,
    create_exponential,
    create_rng,
)

BUILT_IN_GRIDS = {path.stem: path for path in Path(__file__).with_name("grids").glob("*.toml")}

_SYNTHETIC_WORKLOAD_KEYS = ("jobs", "offered", "interarrival", "runtime", "width")
_DEFAULT_JOB_COUNT = 20_000
_DEFAULT_OFFERED_LOAD = 0.7
_DEFAULT_SYNTHETIC_WARM_UP_FRACTION = 0.1
_DEFAULT_SITE_UPLINK_MBPS = 1000.0
_BITS_PER_BYTE = 8

DistributionLoader = Callable[[Distribution | SampleFileSettings], Distribution]


def load_grid(source: str | None = None, log_path: Path | None = None) -> Grid:
    """Load the grid file or built-in grid `source`. The jobs of `log_path` replace its workload."""
    source = source or ("sites" if log_path else "uneven")
    path = BUILT_IN_GRIDS.get(source, Path(source))
    if not path.exists():
        raise UsageError(
            f"{source} is not a file or a built-in grid: {', '.join(sorted(BUILT_IN_GRIDS))}."
        )
    if ".swf" in path.name.lower() and path.suffix.lower() != ".toml":
        raise UsageError(f"{source} has the name of a log, not a grid file. Put --log before it.")
    with add_file_location(path):
        return _build_grid(source, read_toml(GridSettings, path), path.parent, log_path)


def _build_setting_error(key: KeyPath, message: str) -> InvalidSettingError:
    return InvalidSettingError(f"{format_key_path(key)}: {message}", *key)


def _build_grid(
    name: str, settings: GridSettings, base_directory: Path, log_path: Path | None
) -> Grid:
    load = settings.load
    trace = read_swf_log(log_path) if log_path else _read_configured_log(load, base_directory)
    cluster_settings, reliability_factors = _resolve_cluster_settings(settings, trace)
    _check_sample_files_exist(settings, base_directory)
    loader = functools.cache(functools.partial(load_distribution, base_directory=base_directory))
    clusters = []
    for index, cluster in enumerate(cluster_settings):
        key: KeyPath = ("cluster", index) if settings.cluster else ("defaults",)
        clusters.append(_build_cluster(key, cluster, reliability_factors[index], loader))
    default_warm_up_fraction = 0.0 if trace else _DEFAULT_SYNTHETIC_WARM_UP_FRACTION
    return Grid(
        name=f"{name}, {log_path.name}" if log_path else name,
        clusters=tuple(clusters),
        seconds_per_mb=_build_network(cluster_settings, settings.link),
        workload=trace or _build_synthetic_workload(load, clusters),
        input_mb=load.input_mb,
        output_mb=load.output_mb,
        warm_up_fraction=default_warm_up_fraction if load.warm_up is None else load.warm_up,
        requeue=settings.requeue,
        max_attempts=settings.attempts,
        weights=settings.weights,
    )


def _read_configured_log(load: GridLoadSettings, base_directory: Path) -> WorkloadTrace | None:
    if load.log is None:
        return None
    for key in _SYNTHETIC_WORKLOAD_KEYS:
        if getattr(load, key) is not None:
            raise _build_setting_error(
                ("load", key), "this key is for synthetic jobs, and cannot be set with load.log."
            )
    return read_swf_log(resolve_setting_path(base_directory, load.log, "load", "log"))


def _resolve_cluster_settings(
    settings: GridSettings, trace: WorkloadTrace | None
) -> tuple[list[ClusterSettings], list[float]]:
    """Return every cluster's settings with the defaults applied, and its reliability factor."""
    if settings.cluster and settings.sites:
        raise _build_setting_error(("sites",), "a grid has either [sites] or [[cluster]] tables.")
    if settings.cluster:
        clusters = list(settings.cluster)
        reliability_factors = [1.0] * len(clusters)
    elif trace:
        sites = settings.sites or SiteSettings()
        clusters, reliability_factors = _derive_site_clusters(trace, sites, settings.defaults)
    else:
        raise InvalidSettingError(
            "there is no [[cluster]], and no log to take sites from. Pass --log."
        )
    if len(clusters) > MAX_CLUSTERS:
        raise _build_setting_error(
            ("cluster", MAX_CLUSTERS),
            f"a grid may have {MAX_CLUSTERS:,} clusters; got {len(clusters):,}.",
        )
    clusters = [_apply_defaults(cluster, settings.defaults) for cluster in clusters]
    total_node_count = sum(cluster.nodes + (cluster.spares or 0) for cluster in clusters)
    if total_node_count > MAX_NODES:
        raise _build_setting_error(
            ("cluster",),
            f"a grid may have {MAX_NODES:,} nodes, spares included; got {total_node_count:,}.",
        )
    if not any(cluster.share for cluster in clusters):
        raise _build_setting_error(
            ("cluster", 0, "share"), "at least one cluster's share must be more than zero."
        )
    return clusters, reliability_factors


def _check_sample_files_exist(settings: GridSettings, base_directory: Path) -> None:
    """Report a missing sample file at the table that names it, not at one that inherits it."""
    table_by_key: dict[KeyPath, ClusterDefaults] = {("defaults",): settings.defaults}
    table_by_key |= {("cluster", index): table for index, table in enumerate(settings.cluster)}
    for table_key, table in table_by_key.items():
        for name, setting in (("mtbf", table.mtbf), ("mttr", table.mttr)):
            if isinstance(setting, SampleFileSettings):
                resolve_setting_path(base_directory, setting.file, *table_key, name)


def _build_synthetic_workload(
    load: GridLoadSettings, clusters: list[GridCluster]
) -> SyntheticWorkload:
    if load.runtime is None or load.runtime.mean == 0:
        raise _build_setting_error(
            ("load", "runtime"), "[load] needs a log, or a runtime of more than zero."
        )
    if load.offered and load.interarrival:
        raise _build_setting_error(
            ("load", "interarrival"), "set either interarrival or offered, not both."
        )
    width = load.width or create_constant(1)
    mean_work = load.runtime.mean * sample_widths(width, create_rng(0), 200_000).mean()
    total_power = sum(cluster.node_count * cluster.node_power for cluster in clusters)
    offered_load = load.offered or _DEFAULT_OFFERED_LOAD
    interarrival = load.interarrival or create_exponential(
        float(mean_work / total_power / offered_load)
    )
    return SyntheticWorkload(load.jobs or _DEFAULT_JOB_COUNT, interarrival, load.runtime, width)


def _derive_site_clusters(
    trace: WorkloadTrace, sites: SiteSettings, defaults: ClusterDefaults
) -> tuple[list[ClusterSettings], list[float]]:
    """Return one cluster per site of `trace`, and the clusters' reliability factors.

    A cluster has at least as many nodes as the widest job of its site.
    """
    site_names = trace.site_names or ("site 1",)
    site_count = len(site_names)
    if site_count > MAX_CLUSTERS:
        raise UsageError(f"The log has {site_count:,} sites. A grid may have {MAX_CLUSTERS:,}.")
    speeds = sites.speed.draw_samples(create_rng(sites.seed, 0), site_count).tolist()
    reliability_factors = sites.reliability.draw_samples(
        create_rng(sites.seed, 1), site_count
    ).tolist()
    for key, samples in (("speed", speeds), ("reliability", reliability_factors)):
        if min(samples) < MIN_POSITIVE_VALUE:
            raise _build_setting_error(
                ("sites", key),
                f"every sample must be at least {MIN_POSITIVE_VALUE:g}; got {min(samples):g}.",
            )
    clusters = []
    for site_index, name in enumerate(site_names):
        is_at_site = trace.site_indices == (site_index if trace.site_names else -1)
        scaled_peak = np.ceil(sites.peak_share * _compute_peak_usage(trace, is_at_site))
        clusters.append(
            ClusterSettings(
                name=name if site_names.count(name) == 1 else f"{name} ({site_index + 1})",
                nodes=int(max(scaled_peak, trace.widths[is_at_site].max())),
                speed=speeds[site_index] * (defaults.speed or 1),
                uplink_mbps=defaults.uplink_mbps or _DEFAULT_SITE_UPLINK_MBPS,
            )
        )
    return clusters, reliability_factors


def _compute_peak_usage(trace: WorkloadTrace, job_mask: np.typing.NDArray[np.bool_]) -> int:
    """Return the largest number of processors that the jobs in `job_mask` used at one time."""
    start_times = (trace.submit_times + trace.wait_times)[job_mask]
    end_times = start_times + trace.runtimes[job_mask]
    widths = trace.widths[job_mask]
    event_order = np.argsort(np.concatenate([end_times, start_times]), kind="stable")
    return int(np.concatenate([-widths, widths])[event_order].cumsum().max())


def _apply_defaults(cluster: ClusterSettings, defaults: ClusterDefaults) -> ClusterSettings:
    inherited = {key: value for key, value in vars(defaults).items() if vars(cluster)[key] is None}
    return dataclasses.replace(cluster, **inherited)


def _build_cluster(
    key: KeyPath, settings: ClusterSettings, reliability_factor: float, loader: DistributionLoader
) -> GridCluster:
    if (settings.mtbf is None) != (settings.mttr is None):
        raise _build_setting_error(
            key, "set both mtbf and mttr, or neither for nodes that never fail."
        )
    reliability_config = None
    if settings.mtbf and settings.mttr:
        spare_count = settings.spares or 0
        reliability_config = ReliabilityConfig(
            node_count=settings.nodes,
            spare_count=spare_count,
            repair_line_count=settings.repair_lines or settings.nodes + spare_count,
            time_to_failure=loader(settings.mtbf),
            time_to_repair=loader(settings.mttr),
            is_cold_standby=settings.standby == "cold",
            reliability_factor=reliability_factor,
        )
    node_power = (settings.cores or 1) * (settings.speed or 1.0)
    return GridCluster(
        settings.name, settings.nodes, node_power, settings.share, reliability_config
    )


def _build_network(clusters: list[ClusterSettings], links: tuple[LinkSettings, ...]) -> FloatArray:
    """Return `Grid.seconds_per_mb`. All uplinks connect to one extra vertex, the backbone."""
    index_by_name: dict[str, int] = {}
    for index, cluster in enumerate(clusters):
        if cluster.name in index_by_name:
            raise _build_setting_error(
                ("cluster", index, "name"), f'two clusters are named "{cluster.name}".'
            )
        index_by_name[cluster.name] = index
    cluster_count = backbone_vertex = len(clusters)
    edges = [
        (index, backbone_vertex, cluster.uplink_mbps)
        for index, cluster in enumerate(clusters)
        if cluster.uplink_mbps
    ]
    for link_index, link in enumerate(links):
        key = ("link", link_index, "between")
        if len(link.between) != 2 or link.between[0] == link.between[1]:
            raise _build_setting_error(key, "a link joins two different clusters.")
        for name in link.between:
            if name not in index_by_name:
                hint = format_suggestion(name, index_by_name)
                raise _build_setting_error(key, f'no cluster is named "{name}".{hint}')
        edges.append((index_by_name[link.between[0]], index_by_name[link.between[1]], link.mbps))
    return compute_seconds_per_mb(cluster_count + 1, edges)[:cluster_count, :cluster_count].copy()


def compute_seconds_per_mb(
    vertex_count: int, edges: Iterable[tuple[int, int, float]]
) -> FloatArray:
    """Return the transfer time between all pairs of vertices, along the widest path.

    An edge is undirected: (vertex, vertex, Mbit/s). As in Kruskal's algorithm, edges are added in
    descending order of bandwidth, so the first that joins two components is their bottleneck.
    """
    seconds_per_mb = np.full((vertex_count, vertex_count), np.inf)
    np.fill_diagonal(seconds_per_mb, 0)
    component_ids = np.arange(vertex_count)
    for source, target, mbps in sorted(edges, key=lambda edge: -edge[2]):
        if component_ids[source] != component_ids[target]:
            source_mask = component_ids == component_ids[source]
            target_mask = component_ids == component_ids[target]
            seconds_per_mb[np.ix_(source_mask, target_mask)] = _BITS_PER_BYTE / mbps
            seconds_per_mb[np.ix_(target_mask, source_mask)] = _BITS_PER_BYTE / mbps
            component_ids[target_mask] = component_ids[source]
    return seconds_per_mb
