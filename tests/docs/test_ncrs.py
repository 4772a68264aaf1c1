"""The manual's NCRS commands."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.docs.code_blocks import get_code_block
from tests.ncrs.helpers import SMALL_SURVEY, TraceSet, read_sections


@pytest.mark.long
def test_stack_full_line_midpoint_range_and_single_gather(sandbox):
    line = TraceSet.from_survey(replace(SMALL_SURVEY, midpoint_count=4))
    line.replace_fields(sx=line["sx"] + 3960, gx=line["gx"] + 3960).write_file(Path("line.sgy"))
    TraceSet.from_survey(replace(SMALL_SURVEY, midpoint_count=1)).write_file(
        Path("gather.su"), su=True
    )
    steps = sandbox.run_each_line(get_code_block("docs/apps/ncrs.md", "spits ncrs line.sgy"))
    for _, (directory, midpoint_count) in zip(
        steps, [("out", 4), ("try", 2), ("out", 1)], strict=True
    ):
        coherence = read_sections(Path(directory))["coherence"]
        assert len(coherence) == midpoint_count and coherence.max() > 0.5
