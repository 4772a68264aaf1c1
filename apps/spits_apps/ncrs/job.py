"""The job of `spits ncrs`. Heavy imports are deferred, to keep `spits --help` fast."""

import logging
import math
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import spits
from spits_apps.ncrs.options import GeometrySource, Method, StackOptions, StackTask, Units

if TYPE_CHECKING:
    from spits_apps.ncrs.task_plan import TaskPlan
    from spits_apps.ncrs.types import Float32Array

logger = logging.getLogger(__name__)

_MAX_PLOT_SIZE = 1000


def _log_notes(notes: list[str]) -> None:
    for note in notes:
        logger.warning("%s", note)


class Ncrs(spits.Job):
    """Stack a 2D prestack seismic line along its most coherent NCRS surfaces."""

    unit = "interpolations"
    speculate = True

    def __init__(
        self,
        input: spits.Input,
        *,
        output: spits.Output,
        method: Method = StackOptions.method,
        window: int = StackOptions.window,
        midpoint_aperture: float | None = None,
        max_offset: float | None = None,
        v0: float = StackOptions.v0,
        min_velocity: float = StackOptions.min_velocity,
        max_velocity: float = StackOptions.max_velocity,
        max_angle: float = StackOptions.max_angle,
        population: int = StackOptions.population,
        generations: int = StackOptions.generations,
        min_midpoint: float | None = None,
        max_midpoint: float | None = None,
        min_time: float | None = None,
        max_time: float | None = None,
        geometry: GeometrySource = StackOptions.geometry,
        midpoint_spacing: float | None = None,
        units: Units = StackOptions.units,
        sample_interval: float | None = None,
    ) -> None:
        """Lengths are in metres, times in seconds and velocities in m/s, whatever the file uses.

        Parameters
        ----------
        input
            A prestack SEG-Y or SU file, in either byte order, not corrected for moveout.
        output
            The directory for the five SEG-Y sections and their plot.
        method
            The traveltime model: non-hyperbolic CRS, hyperbolic CRS, or common-midpoint hyperbola.
        window
            The length of the semblance window: an odd number of samples.
        midpoint_aperture
            Half-width in metres of the midpoints stacked together. Default: ten midpoint
            spacings, at most 200 m.
        max_offset
            The longest source-receiver distance to use, in metres. Default: all.
        v0
            Velocity at the surface in m/s, used to convert time dip to an angle.
        min_velocity
            The lowest stacking velocity to try, in m/s.
        max_velocity
            The highest stacking velocity to try, in m/s.
        max_angle
            The steepest emergence angle to try, in degrees.
        population
            Candidates in each generation of the differential evolution.
        generations
            Generations at each output sample, including the random initial one.
        min_midpoint
            The first midpoint to output, in metres along the line.
        max_midpoint
            The last midpoint to output, in metres along the line.
        min_time
            The first time to output, in seconds.
        max_time
            The last time to output, in seconds.
        geometry
            Locate traces by source and receiver coordinates, or by the offset and cdp headers.
            With auto, coordinates are used if present.
        midpoint_spacing
            Metres between midpoints: the bin size, or without coordinates the step from one cdp
            number to the next. Default: from the headers.
        units
            The unit of lengths in the headers. With auto, metres unless the file specifies feet.
        sample_interval
            Seconds between samples, if the headers are empty or wrong.
        """
        arguments = locals()
        options = StackOptions(
            **{field.name: arguments[field.name] for field in fields(StackOptions)}
        )

        from spits_apps.ncrs.line import build_line
        from spits_apps.ncrs.reader import read_headers
        from spits_apps.ncrs.sections import validate_output_directory
        from spits_apps.ncrs.task_plan import TaskPlan

        self.input, self.output = input, output
        try:
            self.plan = TaskPlan(build_line(read_headers(input), options), options)
        except spits.UsageError as error:
            raise spits.UsageError(f"{input}: {error}") from None
        validate_output_directory(output, input)
        _log_notes(self.plan.notes)

    def tasks(self) -> TaskPlan:
        return self.plan

    def setup_worker(self) -> None:
        """Compile the kernel or load it from the cache, so that task timings exclude that time."""
        from spits_apps.ncrs.search import compile_kernel

        compile_kernel()

    def work(self, task: StackTask) -> Float32Array:
        import numpy as np

        from spits_apps.ncrs.search import search_surfaces
        from spits_apps.ncrs.surface import COLUMN_COUNT, build_search_space

        midpoint, start_sample, stop_sample = task
        line, options = self.plan.line, self.plan.options
        surfaces = np.zeros((stop_sample - start_sample, COLUMN_COUNT), np.float32)
        # No wave emerges before time zero.
        samples = range(max(start_sample, math.ceil(-line.delay_samples)), stop_sample)
        if samples and (gather_and_method := self.plan.load_gather(self.input, midpoint)):
            gather, method = gather_and_method
            space = build_search_space(options, method, line.interval_seconds)
            surfaces[samples.start - start_sample :] = search_surfaces(
                gather, space, line.delay_samples, samples, midpoint
            )
            candidate_count = len(samples) * options.population * options.generations
            spits.count(candidate_count * gather.trace_count * gather.window)
        return surfaces

    def begin(self) -> None:
        from spits_apps.ncrs.sections import SectionWriter

        plan = self.plan
        vars(self).pop("_section_writer", None)  # releases an abandoned attempt's lock
        self._section_writer = SectionWriter(
            self.output, plan.line, plan.midpoints, plan.samples, plan.describe_settings()
        )

    def commit(self, task: StackTask, result: Float32Array) -> None:
        """Convert `result` to physical units and write it to the sections.

        The conversion is not in `work`, because the last bit of a sine may differ between Workers.
        """
        from spits_apps.ncrs.surface import compute_section_values

        midpoint, start_sample, stop_sample = task
        plan, line = self.plan, self.plan.line
        times = line.get_times(range(start_sample, stop_sample))
        values = compute_section_values(result, times, line.interval_seconds, plan.options.v0)
        self._section_writer.write_samples(
            midpoint - plan.midpoints.start, start_sample - plan.samples.start, values
        )

    def finish(self) -> dict[str, Any]:
        from spits_apps.ncrs.plot import plot_sections
        from spits_apps.ncrs.quality_checks import check_search_bounds
        from spits_apps.ncrs.sections import PLOT_FILE_NAME

        plan, line = self.plan, self.plan.line
        midpoint_step = math.ceil(len(plan.midpoints) / _MAX_PLOT_SIZE)
        sample_step = math.ceil(len(plan.samples) / _MAX_PLOT_SIZE)
        overview = self._section_writer.read_decimated(
            range(0, len(plan.midpoints), midpoint_step), sample_step
        )
        if plan.method == "cmp":
            del overview["angle"], overview["curvature"]
        positions = line.position[plan.midpoints[::midpoint_step]]
        times = line.get_times(plan.samples[::sample_step])
        position_label = "Midpoint (m)" if line.has_positions else "CDP"
        plot_sections(self._section_writer.plot_path, overview, positions, times, position_label)
        self._section_writer.publish_files()
        quality_notes = check_search_bounds(overview, plan.options, line.is_in_feet)
        _log_notes(quality_notes)
        return {
            "output": str(self.output),
            "picture": str(self.output / PLOT_FILE_NAME),
            "method": plan.method,
            "window": plan.options.window,
            "midpoint_aperture": plan.aperture,
            "midpoints": len(plan.midpoints),
            "samples": len(plan.samples),
            "notes": plan.notes + quality_notes,
        }
