"""The client's parts that need no account: reloading changed code, and backing up files."""

import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from spits import UsageError
from spits.bundling.builder import build_bundle
from spits.bundling.inputs import build_input_manifest
from spits.bundling.sources import SourceRoot
from spits_apps.pi import Pi
from spits_infra.client.download import back_up_file
from spits_infra.client.submit import _reload_sources


def test_repeated_edits_keep_sources_of_captured_state(sandbox, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    sandbox.write_file("constants.py", "SCALE = 1")
    first_sources = [SourceRoot(str(Path.cwd()), {"constants.py": b"SCALE = 1"})]
    bundle = replace(build_bundle(Pi(), None)[0], sources=first_sources, script=None)
    for text in ("SCALE = 2", "SCALE = 3"):
        sandbox.write_file("constants.py", text)
        bundle = _reload_sources(bundle)
    assert bundle.state_sources == first_sources
    assert bundle.sources[0].files == {"constants.py": b"SCALE = 3"}


def test_changed_program_is_rejected(tmp_path):
    program = tmp_path / "tool"
    program.write_text("first")
    inputs = [build_input_manifest(program, ())]
    bundle = replace(
        build_bundle(Pi(), None)[0], sources=[], inputs=inputs, executable_inputs=[str(program)]
    )
    assert _reload_sources(bundle).inputs == inputs
    program.write_text("second")
    with pytest.raises(UsageError, match=r"tool has changed.*Start a new run"):
        _reload_sources(bundle)


def test_second_backup_does_not_overwrite_first(tmp_path):
    for text in ("first", "second"):
        (tmp_path / "out").write_text(text)
        back_up_file(tmp_path / "out", "run")
    backups = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert backups == {"out.before-run": "first", "out.before-run-2": "second"}
