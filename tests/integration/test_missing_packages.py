"""On Python 3.15, commands that require segyio or Ray fail before they start a run."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import spits
from spits_apps.ncrs.job import Ncrs
from spits_apps.pi import Pi

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="segyio and Ray install here")

NCRS_COMMAND = "ncrs line.sgy -o out"
INSTALL_COMMAND = "uv venv --allow-existing --python 3.14"


@pytest.mark.parametrize(
    ("command", "package"),
    [
        (NCRS_COMMAND, "segyio"),
        (f"cloud run --config fleet.toml -- {NCRS_COMMAND}", "segyio"),
        (f"estimate --config fleet.toml -- {NCRS_COMMAND}", "segyio"),
        ("demo", "segyio"),
        ("pi --dir run --engine ray://127.0.0.1:9", "ray[client]"),
    ],
)
def test_command_is_rejected_and_creates_no_files(sandbox, command, package):
    Path("line.sgy").touch()
    Path("fleet.toml").write_text(
        'region = "us-east-1"\ninstances = 1\ntypes = ["c5.*"]\nmax_cost = 1'
    )
    process = sandbox.start_spits(*command.split())
    process.assert_usage_error(
        f"needs {package}, which has no build for Python 3.15", INSTALL_COMMAND
    )
    assert process.err.count("has no build") == 1
    assert sorted(os.listdir()) == ["fleet.toml", "line.sgy"]


def test_resume_of_ncrs_is_rejected(sandbox):
    shutil.copytree(Path(__file__).parents[1] / "released/0.1.0/ncrs", "run")
    Path("run/status.json").unlink()  # without it, the run counts as unfinished
    sandbox.start_resume().assert_usage_error("needs segyio", INSTALL_COMMAND)
    assert not Path("run/status.json").exists()


def test_python_api_raises_usage_error(sandbox):
    with pytest.raises(spits.UsageError, match="needs segyio"):
        Ncrs("line.sgy", output="out")
    with pytest.raises(spits.UsageError, match=r"uv pip install '\.\[ray\]'"):
        spits.run(Pi(), dir="run", engine="ray://127.0.0.1:9")
    assert not os.listdir()


@pytest.mark.parametrize("command", ["--help", "ncrs --help", "demo --help"])
def test_help_prints_no_warning(sandbox, command):
    process = sandbox.start_spits(*command.split()).assert_exit_status()
    assert "seismic" in process.out
    assert process.err == ""
