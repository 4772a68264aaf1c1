"""Parsing and validation of grid files, SWF logs and CSV samples."""

import bz2
import gzip
import lzma

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spits import UsageError
from spits_apps.grid import files
from spits_apps.grid.duration_distributions import read_csv_column
from spits_apps.grid.grid_loader import compute_seconds_per_mb, load_grid
from spits_apps.grid.replication import sample_jobs
from spits_apps.grid.swf import read_swf_log
from tests.grid.grids import TWO_CLUSTERS, format_swf_line, load_grid_text

LOG_TEXT = (
    "; MaxJobs: 99\n; Partition: 7 cern.ch\n"
    + format_swf_line(1_132_444_805, 100, 2, site=7)
    + format_swf_line(1_132_444_800, 50, -1, site=7, requested_width=3)
    + format_swf_line(1_132_444_810, 0, 1, site=9)
    + format_swf_line(1_132_444_811, -1, 1, site=9)
    + format_swf_line(1_132_444_812, 5, 1, site=9, status=2)
)
TEXT_ENCODERS = {
    "plain": str.encode,
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank rows": lambda text: text.replace("\n", "\n \n").encode(),
}
DATA_FILE_ENCODERS = {
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
}
LOG_ENCODERS = {
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "extra columns": lambda text: text.replace("-1\n", "-1 7 x\n").encode(),
    "latin-1 comment": lambda text: ("; Zürich\n" + text).encode("latin-1"),
}


@pytest.mark.parametrize("encoding", [*TEXT_ENCODERS, *DATA_FILE_ENCODERS, *LOG_ENCODERS])
def test_log_is_parsed_in_every_encoding(tmp_path, encoding):
    encode = (TEXT_ENCODERS | DATA_FILE_ENCODERS | LOG_ENCODERS)[encoding]
    (tmp_path / "log").write_bytes(encode(LOG_TEXT))
    trace = read_swf_log(tmp_path / "log")
    jobs = np.column_stack([trace.submit_times, trace.runtimes, trace.widths, trace.site_indices])
    assert jobs.tolist() == [[0, 50, 3, 0], [5, 100, 2, 0], [10, 0, 1, 1]]
    assert (trace.site_names, trace.skipped_line_count) == (("cern.ch", "site 9"), 2)


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (LOG_TEXT + "8 12 -1 7 1\n" + LOG_TEXT, "line 8: a job has 18 fields .* this line has 5"),
        (LOG_TEXT + format_swf_line(runtime="1,5"), "line 8: the run time, '1,5', is not a number"),
        (LOG_TEXT + format_swf_line(submit_time="nan"), "line 8: the submit time is not a number"),
        (LOG_TEXT + format_swf_line(width=1.5), "line 8: the number of processors is not a whole"),
        (
            LOG_TEXT + format_swf_line(width=10**7),
            "line 8: the job has more than 1,000,000 processors",
        ),
        ("; only a header\n", "has 0 jobs"),
        (format_swf_line(runtime=-1), "no job has a submit time, a run time and processors"),
        (gzip.compress(LOG_TEXT.encode())[:-12], "corrupt or truncated"),
        (LOG_TEXT.encode("utf-16"), "not UTF-8 text"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_invalid_log_error_has_line_and_cause(tmp_path, content, expected_error):
    (tmp_path / "a.swf").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UsageError, match=rf"a\.swf.*{expected_error}"):
        read_swf_log(tmp_path / "a.swf")


def test_size_limit_applies_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 10_000)
    (tmp_path / "a.gz").write_bytes(gzip.compress(LOG_TEXT.encode() * 100))
    with pytest.raises(UsageError, match="exceeds the limit of 10,000 bytes"):
        read_swf_log(tmp_path / "a.gz")


def test_site_size_is_scaled_peak_but_at_least_widest_job(tmp_path):
    log_path = tmp_path / "a.swf"
    log_path.write_text(LOG_TEXT + format_swf_line(1_132_444_800, 9, 4, site=7, wait=200))
    sizes = [(cluster.name, cluster.node_count) for cluster in load_grid(None, log_path).clusters]
    assert sizes == [("cern.ch", 5), ("site 9", 1)]
    halved_grid = load_grid_text(tmp_path, 'load.log = "a.swf"\nsites.peak_share = 0.5')
    assert [cluster.node_count for cluster in halved_grid.clusters] == [4, 1]
    assert halved_grid.seconds_per_mb.tolist() == [[0, 0.008], [0.008, 0]]


def test_log_sites_map_to_clusters_round_robin(tmp_path):
    log_path = tmp_path / "a.swf"
    log_path.write_text("".join(format_swf_line(site=site) for site in (5, 6, 8)))
    grid = load_grid_text(tmp_path, TWO_CLUSTERS, log_path)
    assert sample_jobs(grid, (0,))["origin"].tolist() == [0, 1, 0]


@pytest.mark.parametrize("encoding", TEXT_ENCODERS)
def test_grid_file_is_parsed_in_every_encoding(tmp_path, encoding):
    (tmp_path / "grid.toml").write_bytes(TEXT_ENCODERS[encoding](TWO_CLUSTERS))
    grid = load_grid(str(tmp_path / "grid.toml"))
    cluster = grid.clusters[1]
    assert (cluster.name, cluster.node_count, cluster.node_power) == ("small", 4, 2)
    config = cluster.reliability_config
    assert config.repair_line_count == 4
    assert (config.time_to_failure.kind, config.mtbf) == ("exponential", 360_000)
    assert grid.seconds_per_mb[0, 1] == 0.1
    assert grid.workload.interarrival.mean == pytest.approx(3600 / 24 / 0.7)


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_error"),
    [
        ("speed", "sped", r'line 16: unknown key "sped" in cluster\[1\]. Did you mean "speed"'),
        ("[load]", "tries = 1\n[load]", 'line 1: unknown key "tries"'),
        ("[[link]]", "[[links]]", 'line 18: unknown key "links". Did you mean "link"'),
        ("nodes = 4", "nodes = 0", "line 15: .* 0 is not a whole number from 1"),
        ("nodes = 4", "nodes = 1_000_000", "line 9: .* 1,000,000 nodes"),
        ("nodes = 4", "", r'line 13: the key "nodes" is missing in cluster\[1\]'),
        ("nodes = 4", "nodes = ", "line 15, column"),
        ("speed = 2.0", "speed = nan", "line 16: .* nan is not a number"),
        ("speed = 2.0", 'standby = "warm"', "line 16: .* one of hot, cold"),
        ('name = "small"', 'name = "big"', 'line 14: .* two clusters are named "big"'),
        ('name = "small"', 'name = "\\u001b[2J"', "line 14: .* printable"),
        ('"small"]', '"smal"]', 'line 19: .* named "smal". Did you mean "small"'),
        (', "small"]', "]", "line 19: .* joins two different clusters"),
        ('"100h"', "100", "line 6: .* Write it with a unit"),
        ('"2h"', '"0h"', "line 7: .* at least 1ms"),
        ('mttr = "2h"', "", "line 9: .* both mtbf and mttr"),
        ('"exponential"', '"weibull"', 'line 3: .* "shape" is missing'),
        ("jobs = 400", "jobs = 1e9", "line 2: .* from 1 to 2,000,000"),
        ("jobs = 400", 'log = "a.swf"', "line 3: .* cannot be set with load.log"),
        ("jobs = 400", 'offered = 1\ninterarrival = "1m"', "line 3: .* not both"),
        ("mbps = 80", "mbps = 80\n[weights]\nfastest = 1\nrisk = 2", "line 23: .* not a strategy"),
        ("mbps = 80", "mbps = 80\n[weights]\nfastest = 0", "line 21: .* more than zero"),
        ("mbps = 80", "mbps = 80\n[sites]", "line 21: .* either"),
        ("speed = 2.0", '[cluster.mttr]\nkind = "x"', "line 17: .* kind must be one of"),
        ("[[link]]", "[link]", r"line 18: .* Write \[\[link\]\]"),
        ("mbps = 80", "mbps = 80\nattempts = 3", "line 21: .* Put attempts at the top"),
        ("mbps = 80", "mbps = 80\n[weights]\nrequeue = 1", "line 22: .* Put requeue at the top"),
        ('"2h"', '{file = "no.csv", column = "a", unit = "1h"}', "line 7: .* no file .*no.csv"),
        ('"2h"', '{file = "~no one/a", column = "a", unit = "1h"}', "line 7: .* no file"),
    ],
)
def test_invalid_grid_file_error_has_line_and_cause(tmp_path, old_text, new_text, expected_error):
    with pytest.raises(UsageError, match=rf"grid\.toml.*{expected_error}"):
        load_grid_text(tmp_path, TWO_CLUSTERS.replace(old_text, new_text))


@pytest.mark.parametrize(("separator", "line_number"), [(" ", 1), ("  # old, {\n", 3)])
def test_error_in_inline_cluster_array_has_line(tmp_path, separator, line_number):
    first_table = '{name = "a, {", nodes = 1, mttr = {kind = "constant", value = "1h"}},'
    text = separator.join(["cluster = [", first_table, '{name = "b", nodes = 0}]'])
    with pytest.raises(UsageError, match=rf"line {line_number}: cluster\[1\]\.nodes"):
        load_grid_text(tmp_path, text)


def test_log_passed_as_grid_suggests_log_flag(tmp_path):
    (tmp_path / "a.swf.gz").write_bytes(gzip.compress(LOG_TEXT.encode()))
    with pytest.raises(UsageError, match="Put --log before it"):
        load_grid(str(tmp_path / "a.swf.gz"))


REPAIRS_CSV = "Node,Down Time\na,6\nb,\nc,14.5\n"
CSV_ENCODERS = {
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "spaces and quotes": lambda text: text.replace(",", ', "').replace("\n", '"\n').encode(),
    "title and capitals": lambda text: ("Repairs, 2005\n" + text.upper()).encode(),
}


@pytest.mark.parametrize("encoding", [*TEXT_ENCODERS, *DATA_FILE_ENCODERS, *CSV_ENCODERS])
def test_csv_sample_is_parsed_in_every_encoding(tmp_path, encoding):
    encode = (TEXT_ENCODERS | DATA_FILE_ENCODERS | CSV_ENCODERS)[encoding]
    (tmp_path / "repairs.csv").write_bytes(encode(REPAIRS_CSV))
    sample = '{ kind = "sample", file = "repairs.csv", column = "Down Time", unit = "1m" }'
    grid = load_grid_text(tmp_path, TWO_CLUSTERS.replace('"2h"', sample))
    assert grid.clusters[0].reliability_config.time_to_repair.values == (360, 870)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (REPAIRS_CSV + "d,-3\n", "line 5: '-3' is not a duration"),
        (REPAIRS_CSV + "d,1,5\n", "line 5: the row has more cells than the header"),
        ("Node;Down Time\na;1,5\n", "line 2: '1,5' is not a duration"),
        ("Node,Downtime\na,1\n", "no column named 'Down Time'. Did you mean \"downtime\""),
        ("Down Time,down time\n1,2\n", "line 1: two columns"),
        ("Down Time\n", "no values"),
    ],
)
def test_invalid_csv_error_has_line_and_cause(tmp_path, text, expected_error):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UsageError, match=expected_error):
        read_csv_column(tmp_path / "a.csv", "Down Time")


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.integers(1, 9)), max_size=9))
def test_transfer_time_matches_floyd_warshall_widest_path(links):
    bandwidth = np.where(np.eye(6), np.inf, 0)
    for source, target, mbps in links:
        bandwidth[source, target] = bandwidth[target, source] = max(bandwidth[source, target], mbps)
    for vertex in range(6):
        bandwidth = np.maximum(bandwidth, np.minimum(bandwidth[:, [vertex]], bandwidth[[vertex]]))
    with np.errstate(divide="ignore"):
        assert (compute_seconds_per_mb(6, links) == 8 / bandwidth).all()
