"""`spits demo`: stacks a synthetic seismic line on a local fleet, and measures the errors."""

import filecmp
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from cyclopts import Parameter

import spits
from spits.cli.foreground import install_interrupt_handlers
from spits.cli.output import open_summary_stream
from spits.units import format_quantity

if TYPE_CHECKING:
    from spits_apps.ncrs.synthetic import Survey

_DEFAULT_DIRECTORY = Path("spits-demo")
_MIN_EVENT_SEPARATION_SECONDS = 0.06
"""Events that are closer interfere, so the analytic solution of neither applies."""


class _EventErrors(NamedTuple):
    """One event's errors against the analytic solution: velocity in percent, angle in degrees.

    The field names are keys of the JSON output.
    """

    event: str
    midpoints: int
    velocity_median: float
    velocity_worst: float
    angle_median: float
    angle_worst: float

    def __str__(self) -> str:
        return (
            f"{self.event:32} velocity {self.velocity_median:.2f}% ({self.velocity_worst:.2f}%)   "
            f"angle {self.angle_median:.2f} ({self.angle_worst:.2f}) degrees   "
            f"at {self.midpoints} midpoints"
        )


def run_demo(
    *,
    output_directory: Annotated[
        Path, Parameter(name="--output", alias="-o", metavar="DIR")
    ] = _DEFAULT_DIRECTORY,
    no_browser: bool = False,
    json: bool = False,
) -> None:
    """Stack a noisy seismic line on a simulated spot fleet, and compare it with the exact answer.

    Parameters
    ----------
    output_directory
        The directory for the line, the sections, their picture and the fleet's report.
    no_browser
        Do not open the report.
    json
        Print one JSON document.
    """
    import webbrowser

    install_interrupt_handlers()
    with open_summary_stream(json) as stream:
        report = _stack_synthetic_line(output_directory)
        report.show(json, stream)
        # Without a display, a text-mode browser would take over the terminal.
        has_display = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
        if has_display and stream.isatty() and not no_browser:
            webbrowser.open(Path(report.document["report"]).as_uri())


def _stack_synthetic_line(output_directory: Path) -> spits.Report:
    from spits_apps.ncrs.job import Ncrs
    from spits_apps.ncrs.sections import DirectoryLock
    from spits_apps.ncrs.synthetic import Diffractor, Plane, Survey
    from spits_infra.demo.fleet import run_on_local_fleet

    start_time = time.perf_counter()
    survey = Survey(
        events=(Plane(300, 6), Diffractor(450, 650), Diffractor(1100, 800), Plane(1400, -12)),
        midpoint_count=61,
        sample_count=376,
    )
    line_path = output_directory / "demo-line.sgy"
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        with DirectoryLock(output_directory):
            _write_line_if_changed(survey, line_path)
    except OSError as error:
        raise spits.UsageError(f"{line_path}: {error.strerror}; choose another -o.") from error
    print(
        f"Wrote {line_path}: {survey.midpoint_count * len(survey.offsets):,} noisy traces "
        "over two dipping planes and two diffractors.",
        file=sys.stderr,
    )
    job = Ncrs(spits.Input(line_path), output=spits.Output(output_directory), v0=survey.velocity)
    result = run_on_local_fleet(job)
    report_path = output_directory.absolute() / "report.html"
    with DirectoryLock(output_directory):
        errors = _measure_errors(survey, output_directory)
        report_path.write_text(result.report_html, encoding="utf-8")
    elapsed_seconds = time.perf_counter() - start_time
    lines = [
        f"\nMeasured {job.unit} per simulated dollar:",
        *(
            f"  {instance_type:16}{format_quantity(units)}"
            for instance_type, units in result.units_per_dollar.items()
        ),
        "\nError against the exact answer, median (worst), except where events cross:",
        *(f"  {event_errors}" for event_errors in errors),
        f"\nDone in {elapsed_seconds:.0f} s. The picture is {result.picture_path}",
        f"The report is {report_path}",
    ]
    document = {
        "seconds": elapsed_seconds,
        "picture": result.picture_path,
        "report": str(report_path),
        "units_per_dollar": result.units_per_dollar,
        "errors": [event_errors._asdict() for event_errors in errors],
    }
    return spits.Report("\n".join(lines), document)


def _write_line_if_changed(survey: Survey, line_path: Path) -> None:
    """Write the survey to `line_path` unless that file is identical.

    An identical file is kept: a demo that has not locked the directory yet may be reading it.
    """
    temp_path = line_path.with_name(f"{line_path.name}.partial")
    try:
        survey.write_segy(temp_path)
        if not (line_path.is_file() and filecmp.cmp(temp_path, line_path, shallow=False)):
            temp_path.replace(line_path)
    finally:
        temp_path.unlink(missing_ok=True)


def _measure_errors(survey: Survey, output_directory: Path) -> list[_EventErrors]:
    import numpy as np

    from spits_apps.ncrs.segy import segyio

    def read_section(name: str) -> np.typing.NDArray[np.float32]:
        with segyio.open(str(output_directory / f"{name}.sgy"), ignore_geometry=True) as file:
            return np.asarray(file.trace.raw[:])

    velocity, angle = read_section("velocity"), read_section("angle")
    errors_by_event: list[list[tuple[float, float]]] = [[] for _ in survey.events]
    for midpoint_index in range(survey.midpoint_count):
        position = midpoint_index * survey.spacing
        solutions = [event.compute_solution(position, survey.velocity) for event in survey.events]
        for errors, solution in zip(errors_by_event, solutions, strict=True):
            is_isolated = all(
                abs(other.time - solution.time) >= _MIN_EVENT_SEPARATION_SECONDS
                for other in solutions
                if other is not solution
            )
            if is_isolated:
                index = midpoint_index, round(solution.time / survey.interval_seconds)
                velocity_error_percent = 100 * (velocity[index] / solution.velocity - 1)
                errors.append((velocity_error_percent, angle[index] - solution.angle))

    summaries = []
    for event, errors in zip(survey.events, errors_by_event, strict=True):
        velocity_errors, angle_errors = np.percentile(np.abs(errors), [50, 100], axis=0).T.tolist()
        summaries.append(_EventErrors(str(event), len(errors), *velocity_errors, *angle_errors))
    return summaries
