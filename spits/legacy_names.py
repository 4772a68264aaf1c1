"""The names in the pickles of format 1 run directories, and what they are called now.

A later format's pickles in the same journal pass through these tables too, so an old name must
never be given to something else.
"""

MOVED_NAMES: dict[str, str] = {
    # The runtime
    "spits.adapters.binaries.job:_Closing": "spits.adapters.binaries.job:_StageEnd",
    "spits.adapters.binaries.job:_Opening": "spits.adapters.binaries.job:_StageStart",
    "spits.adapters.binaries.job:_Work": "spits.adapters.binaries.job:_StageTask",
    "spits.adapters.calls:CallJob": "spits.adapters.call_queue:CallJob",
    "spits.errors:BadSetting": "spits.errors:InvalidSettingError",
    "spits.errors:UnknownKey": "spits.errors:UnknownKeyError",
    "spits.job:_JobType": "spits.job:_JobMetaclass",
    "spits.shipping.bundle:cached_again": "spits.bundling.special_objects:rebuild_cached_function",
    "spits.wire.parcels:job_class": "spits.serialization:resolve_job_class",
    # Commands and job binaries
    "spits.adapters.commands.publishing:Destination": (
        "spits.adapters.commands.output_writer:OutputWriter"
    ),
    "spits.adapters.commands.template:Template": "spits.adapters.commands.template:CommandTemplate",
    # Cloud runs
    "spits_infra.cloud.mapped:Map": "spits_infra.client.map_job:Map",
    # The optimizer's model
    "spits_optimizer.model:Spec": "spits_optimizer.model:InstanceTypeSpec",
    # The spot market simulator
    "spits_optimizer.simulator.compare:Setting": "spits_optimizer.simulator.compare:PolicySetting",
    "spits_optimizer.simulator.run:Outcome": "spits_optimizer.simulator.run:SimulationResult",
    "spits_optimizer.simulator.scenario:Phase": "spits_optimizer.simulator.scenario:WorkloadPhase",
    "spits_optimizer.simulator.world:Trace": (
        "spits_optimizer.simulator.resolved_scenario:AvailabilityTrace"
    ),
    "spits_optimizer.simulator.world:World": (
        "spits_optimizer.simulator.resolved_scenario:ResolvedScenario"
    ),
    # NCRS
    "spits_apps.ncrs.formats:Format": "spits_apps.ncrs.formats:FileFormat",
    "spits_apps.ncrs.line:Line": "spits_apps.ncrs.line:SeismicLine",
    "spits_apps.ncrs.options:Options": "spits_apps.ncrs.options:StackOptions",
    "spits_apps.ncrs.plan:Plan": "spits_apps.ncrs.task_plan:TaskPlan",
    # The datacenter simulator, and code that both simulators share
    "spits_apps.datacenter.replicating:DatacenterRun": "spits_apps.datacenter.jobs:DatacenterRun",
    "spits_apps.datacenter.replicating:DatacenterSweep": (
        "spits_apps.datacenter.jobs:DatacenterSweep"
    ),
    "spits_apps.datacenter.replicating:DatacenterValidation": (
        "spits_apps.datacenter.jobs:DatacenterValidation"
    ),
    "spits_apps.datacenter.settings:Scenario": "spits_apps.datacenter.settings:DatacenterScenario",
    "spits_apps.datacenter.model:Model": "spits_apps.datacenter.model:DatacenterModelConfig",
    "spits_apps.datacenter.load:Load": "spits_apps.datacenter.load_config:DatacenterLoadConfig",
    "spits_apps.datacenter.load:Machines": "spits_apps.datacenter.load_config:MachinePoolConfig",
    "spits_apps.datacenter.load:Jobs": "spits_apps.datacenter.load_config:JobMixConfig",
    "spits_apps.datacenter.load:Initial": "spits_apps.datacenter.load_config:InitialJobsConfig",
    "spits_apps.datacenter.load:Arriving": "spits_apps.datacenter.load_config:ArrivingJobsConfig",
    "spits_apps.studies.distributions:Distribution": (
        "spits_apps.simulation.distributions:Distribution"
    ),
    # The grid simulator
    "spits_apps.grid.comparing:GridRun": "spits_apps.grid.jobs:GridRun",
    "spits_apps.grid.comparing:GridComparison": "spits_apps.grid.jobs:GridComparison",
    "spits_apps.grid.measures:Outcome": "spits_apps.grid.results:ReplicationMetrics",
    "spits_apps.grid.model:Cluster": "spits_apps.grid.model:GridCluster",
    "spits_apps.grid.model:Upkeep": "spits_apps.grid.model:ReliabilityConfig",
    "spits_apps.grid.model:Log": "spits_apps.grid.model:WorkloadTrace",
    "spits_apps.grid.model:Stream": "spits_apps.grid.model:SyntheticWorkload",
    "spits_apps.grid.results:Finalist": "spits_apps.grid.results:CandidateWeights",
    "spits_apps.grid.results:Results": "spits_apps.grid.results:StrategyResults",
    "spits_apps.grid.tuning:Effort": "spits_apps.grid.tuning:SearchBudget",
    "spits_apps.grid.uptime:GridAvailability": "spits_apps.grid.availability_job:GridAvailability",
    "spits_apps.grid.uptime:Tally": "spits_apps.grid.results:UptimeCounters",
}
"""From "module:name" in format 1 to "module:name" now."""

RENAMED_ATTRIBUTES: dict[str, dict[str, str]] = {
    # The runtime
    "spits.job:Job": {"_programs": "_executable_inputs"},
    "spits.job:MapJob": {"spread": "unpack_arguments"},
    # Commands and job binaries
    "spits.adapters.commands.job:Exec": {
        "_items": "_compressed_items",
        "_base": "_base_directory",
        "_destination": "_output_writer",
        "_delivered": "_delivered_paths",
    },
    "spits.adapters.commands.output_writer:OutputWriter": {
        "place": "location",
        "_items_inside": "_input_names",
        "_host": "_launch_host",
        "_token": "_run_token",
    },
    "spits.adapters.commands.template:CommandTemplate": {
        "uses": "placeholder_names",
        "_parts": "_word_parts",
        "out_is_folder": "is_output_directory",
        "out_has_suffix": "has_output_suffix",
        "in_script": "shell_script_placeholders",
    },
    # The spot market simulator
    "spits_optimizer.simulator.compare:PolicyComparison": {
        "world": "resolved_scenario",
        "folder": "output_directory",
    },
    "spits_optimizer.simulator.resolved_scenario:AvailabilityTrace": {"gap": "gap_seconds"},
    "spits_optimizer.simulator.resolved_scenario:ResolvedScenario": {
        "start": "start_time",
        "on_demand": "on_demand_prices",
        "history": "price_history",
        "boots": "boot_durations",
        "advised_rates": "advisor_interruption_rates",
    },
    # NCRS
    "spits_apps.ncrs.formats:FileFormat": {
        "order": "byte_order",
        "samples": "sample_count",
        "size": "data_bytes",
        "start": "data_offset",
        "code": "sample_format_code",
        "interval": "interval_us",
        "units": "measurement_system",
        "stated_traces": "declared_trace_count",
        "fixed_length": "has_fixed_length",
    },
    "spits_apps.ncrs.line:SeismicLine": {
        "format": "file_format",
        "weighted": "is_weighted",
        "feet": "is_in_feet",
        "trace": "trace_index",
        "distance": "bin_distance",
        "lag": "lag_samples",
        "first": "first_trace",
        "point": "map_point",
        "located": "has_positions",
    },
    "spits_apps.ncrs.task_plan:TaskPlan": {
        "low": "aperture_start",
        "high": "aperture_stop",
        "_pieces": "_task_counts",
    },
    # The datacenter simulator, and code that both simulators share
    "spits_apps.datacenter.jobs:DatacenterJob": {
        "folder": "workload_directory",
        "replications": "replication_count",
    },
    "spits_apps.datacenter.jobs:DatacenterSweep": {"points": "sweep_points"},
    "spits_apps.datacenter.settings:DatacenterScenario": {
        "warm_up": "warm_up_seconds",
        "end": "end_seconds",
        "trace_end": "trace_end_seconds",
    },
    # The grid simulator
    "spits_apps.grid.availability_job:GridAvailability": {
        "upkeep": "reliability_config",
        "failures": "failure_count",
        "replications": "replication_count",
        "target": "target_availability",
        "choices": "redundancy_options",
    },
    "spits_apps.grid.jobs:_StrategyEvaluationJob": {
        "strategies": "weights_by_strategy",
        "replications": "replication_count",
    },
    "spits_apps.grid.model:GridCluster": {
        "nodes": "node_count",
        "power": "node_power",
        "share": "arrival_share",
        "upkeep": "reliability_config",
    },
    "spits_apps.grid.model:Grid": {
        "load": "workload",
        "warm_up": "warm_up_fraction",
        "attempts": "max_attempts",
    },
    "spits_apps.grid.model:ReliabilityConfig": {
        "nodes": "node_count",
        "spares": "spare_count",
        "repair_lines": "repair_line_count",
        "life": "time_to_failure",
        "repair": "time_to_repair",
        "cold": "is_cold_standby",
        "reliability": "reliability_factor",
    },
    "spits_apps.grid.model:SyntheticWorkload": {"jobs": "job_count"},
    "spits_apps.grid.model:WorkloadTrace": {
        "submit": "submit_times",
        "wait": "wait_times",
        "runtime": "runtimes",
        "width": "widths",
        "site": "site_indices",
        "sites": "site_names",
        "skipped": "skipped_line_count",
    },
    "spits_apps.grid.results:CandidateWeights": {
        "score": "selection_score",
        "unseen": "holdout_results",
    },
    "spits_apps.grid.results:StrategyResults": {"outcomes": "replications"},
    "spits_apps.grid.results:UptimeCounters": {"outages": "outage_count"},
    "spits_apps.grid.tuning:GridTuning": {
        "measure": "metric",
        "effort": "budget",
        "replications": "replication_count",
    },
    "spits_apps.grid.tuning:SearchBudget": {
        "searches": "search_count",
        "generations": "generation_count",
        "search_replications": "replications_per_search",
    },
}
"""By "module:name" of a class now: its instances' old and new attribute names.

Subclasses inherit an entry. A named tuple or a dataclass with slots is pickled by position, and
needs none.
"""
