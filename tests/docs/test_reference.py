"""The manual agrees with the real commands, settings keys, JSON fields and variables."""

import dataclasses
import json
import re
import shlex
import typing
from pathlib import Path

import pytest

import spits
from spits.cli.main import build_app
from spits.decoding import get_field_types
from spits_apps.datacenter.settings import DatacenterSettingsFile as DatacenterSettings
from spits_apps.grid.settings import GridSettings
from spits_optimizer.providers.aws.config import AwsFleetConfig, CloudFleetConfig
from spits_optimizer.simulator.scenario import Scenario
from tests.docs.code_blocks import (
    PAGES,
    ROOT,
    list_code_blocks,
    read_page,
    read_sections_by_anchor,
    read_sources,
)

SETTINGS_PAGE = ROOT / "docs/reference/settings.md"


@pytest.fixture(scope="module")
def app():
    return build_app("--help")


def iter_command_names(group, prefix):
    for name in group:
        if not name.startswith("-"):
            yield f"{prefix} {name}"
            yield from iter_command_names(group[name], f"{prefix} {name}")


def collect_setting_keys(settings_type):
    """Return the keys of `settings_type` and of its nested tables.

    An `Annotated` type is a leaf, because it has its own parser.
    """
    if dataclasses.is_dataclass(settings_type):
        field_types = get_field_types(settings_type)
        return set(field_types).union(*map(collect_setting_keys, field_types.values()))
    if typing.get_origin(settings_type) is typing.Annotated:
        return set()
    return set().union(*map(collect_setting_keys, typing.get_args(settings_type)))


def collect_documented_names(page, anchor):
    """Return the words inside the code spans of one section."""
    code_spans = re.findall(r"`(.*?)`", read_sections_by_anchor(page)[anchor])
    return set(re.findall(r"\w+", " ".join(code_spans)))


def test_api_reference_lists_every_public_name():
    members = re.search(r"members: \[(.*)\]", read_page("docs/reference/python-api.md"))[1]
    assert sorted(members.split(", ")) == sorted(spits.__all__)


def test_generated_reference_has_every_command(app, sandbox):
    generator = sandbox.start_python(ROOT / ".ci/generate_command_reference.py")
    reference = generator.assert_exit_status().out
    headings = re.findall(r"^#+ (spits .*)", reference, re.MULTILINE)
    assert sorted(headings) == sorted(iter_command_names(app, "spits"))
    assert "spits cloud run" in headings
    assert "--no-json" not in reference


@pytest.mark.parametrize("page", PAGES)
def test_command_lines_in_code_blocks_parse(page, app):
    """Check the syntax quickly, because only long tests run many of these commands."""
    code = "".join(list_code_blocks(page))
    for line in re.findall(r"(?:^|\$ |ssh \w+ |exec |nohup )(spits [a-z].*)", code, re.MULTILINE):
        line = re.sub(r" +#.*| >.*|(?<=json)'$", "", line)
        outer_command, _, job_command = line.partition(" -- ")
        commands = [line]
        if job_command and outer_command.startswith(("spits cloud", "spits estimate")):
            commands.append(f"spits {job_command}")
        for command in commands:
            app.parse_args(shlex.split(command)[1:], exit_on_error=False, print_error=False)


@pytest.mark.parametrize(
    ("row_label", "settings_type"),
    [
        ("Cloud fleet", CloudFleetConfig),
        ("Own workers", AwsFleetConfig),
        ("Scenario", Scenario),
        ("Datacenter", DatacenterSettings),
        ("Grid", GridSettings),
    ],
)
def test_setting_keys_are_documented(row_label, settings_type):
    row = re.search(rf"^\| {row_label} \|.*", read_page(SETTINGS_PAGE), re.MULTILINE)[0]
    documented_names = set()
    for path, anchor in re.findall(r"\]\(([^)#]*)#([\w-]+)\)", row):
        page = SETTINGS_PAGE.parent / path if path else SETTINGS_PAGE
        documented_names |= collect_documented_names(page, anchor)
    assert collect_setting_keys(settings_type) - documented_names == set()


def test_status_fields_are_documented(sandbox):
    run = sandbox.start_spits("pi", "--blocks", 3, "--size", 10, "--dir", "run", "--json")
    summary = run.assert_exit_status().summary
    page = "docs/reference/json-output.md"
    summary_names = collect_documented_names(page, "run-summary")
    assert set(summary) - summary_names == set()

    [worker_status_path] = Path("run/workers").glob("*/status.json")
    worker_names = summary_names | collect_documented_names(page, "worker-status")
    assert set(json.loads(worker_status_path.read_text())) - worker_names == set()


def test_simulation_fields_are_documented(sandbox):
    run = sandbox.start_spits("sim", "run", "paper", "--policy", "batch", "--json")
    names = collect_documented_names("docs/reference/json-output.md", "simulator-commands")
    assert set(run.assert_exit_status().summary) - names == set()


def test_environment_variables_are_documented():
    pattern = r'(?:environ\.get\(|environ\[|getenv\()"(\w+)"'
    variables = set(re.findall(pattern, "".join(read_sources())))
    documented_names = collect_documented_names("docs/reference/cli.md", "environment-variables")
    assert variables
    assert variables - documented_names == set()
