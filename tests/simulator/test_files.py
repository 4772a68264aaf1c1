import gzip
import json
import re
from pathlib import Path

import pytest

from spits import UsageError
from spits_optimizer.simulator.readers.instance_tables import (
    read_boot_times,
    read_catalog,
    read_speeds,
)
from spits_optimizer.simulator.readers.prices import get_region_id, read_prices
from spits_optimizer.simulator.scenario_loader import load_scenario
from spits_optimizer.snapshot_json import parse_snapshot
from tests.simulator.scenarios import PRICES, create_scenario

PLAIN_CSV = """\
Timestamp,AvailabilityZone,InstanceType,SpotPrice
2023-06-01T00:00:00Z,us-east-1a,c5.large,0.031
2023-06-01T06:30:00Z,us-east-1b,m5.large,0.04
"""
EXPECTED_ROWS = [
    ("c5.large", "us-east-1a", 0.031, 1685577600),
    ("m5.large", "us-east-1b", 0.04, 1685601000),
]
NEWEST_FIRST = [
    ("us-east-1b", "m5.large", "Linux/UNIX (Amazon VPC)", "0.040000", "2023-06-01T06:30:00+00:00"),
    ("us-east-1a", "c5.large", "Windows", "0.120000", "2023-06-01T00:00:00.000Z"),
    ("us-east-1a", "c5.large", "Red Hat Enterprise Linux", "0.090000", "2023-06-01T00:00:00.000Z"),
    ("us-east-1a", "c5.large", "Linux/UNIX", "0.031000", "2023-06-01T00:00:00.000Z"),
]
JSON_KEYS = ("AvailabilityZone", "InstanceType", "ProductDescription", "SpotPrice", "Timestamp")
JSON_OBJECTS = [dict(zip(JSON_KEYS, row, strict=True)) for row in NEWEST_FIRST]
CLI_JSON = json.dumps({"SpotPriceHistory": JSON_OBJECTS, "NextToken": ""}, indent=4)
CONTENT_BY_FORMAT = {
    "plain": PLAIN_CSV,
    "excel": "\ufeffsep=;\r\n"
    + PLAIN_CSV.replace(",", ";").replace("0.0", "0,0").replace("\n", "\r\n")
    + ";;;\r\n",
    "macintosh": PLAIN_CSV.replace("\n", "\r"),
    "macintosh with bom": "\ufeff" + PLAIN_CSV.replace("\n", "\r"),
    "total row": PLAIN_CSV + "Total,,,0.071\n",
    "uppercase": PLAIN_CSV.upper(),
    "title and blank rows": "Spot prices\n\n" + PLAIN_CSV.replace("\n", "\n\n"),
    "concatenated": PLAIN_CSV.replace("0.031\n", "0.031\n" + PLAIN_CSV.splitlines()[0] + "\n"),
    "pandas": ",spot_price,instance_type,zone,time\n"
    "0,$0.031,c5.large,us-east-1a,2023-06-01 02:00:00+02:00\n"
    "1,4e-2,m5.large,us-east-1b,2023-06-01 06:30\n",
    "unix times": PLAIN_CSV.replace("2023-06-01T00:00:00Z", "1685577600"),
    "cli json": CLI_JSON,
    "cli json, two pages": json.dumps({"SpotPriceHistory": JSON_OBJECTS[:1]})
    + "\n"
    + json.dumps(JSON_OBJECTS[1:]),
    "cli json, truncated": CLI_JSON[: CLI_JSON.rindex("]")] + ', {"Avail',
    "json lines": "\n".join(map(json.dumps, JSON_OBJECTS)),
    "cli text": "".join("\t".join(["SPOTPRICEHISTORY", *row]) + "\n" for row in NEWEST_FIRST),
    "cli text, one page": "".join(
        "\t".join(["SPOTPRICEHISTORY", *row]) + "\n" for row in NEWEST_FIRST
    )
    + "NEXTTOKEN\tabc\n",
    "unknown heading": "\n".join(
        map(",".join, [("zone", "type", "kind", "price", "time"), *NEWEST_FIRST])
    ),
    "unix milliseconds": PLAIN_CSV.replace("2023-06-01T00:00:00Z", "1685577600000"),
    "no headings": "".join("\t".join(row) + "\n" for row in NEWEST_FIRST),
}


@pytest.mark.parametrize(
    ("file_format", "compress"),
    [(file_format, bytes) for file_format in CONTENT_BY_FORMAT]
    + [
        (file_format, gzip.compress)
        for file_format in ("excel", "macintosh", "cli json", "cli text")
    ],
)
def test_price_history_is_read_in_each_format(tmp_path, file_format, compress):
    (tmp_path / "prices").write_bytes(compress(CONTENT_BY_FORMAT[file_format].encode()))
    assert read_prices(tmp_path / "prices").rows() == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("", "is empty"),
        (PLAIN_CSV.encode("utf-16"), "not UTF-8"),
        (gzip.compress(PLAIN_CSV.encode())[:40], "not UTF-8"),
        (PLAIN_CSV.replace("SpotPrice", "Cost"), "no column for the price"),
        (PLAIN_CSV.replace("Timestamp", "SpotPrice"), "two columns headed SpotPrice"),
        (PLAIN_CSV.replace("2023-06-01T06:30:00Z", "01/06/2023"), "line 3: the time '01/06/2023'"),
        (PLAIN_CSV.replace("0.04", "free"), "line 3: the price 'free'"),
        (PLAIN_CSV.replace("0.04", "-1"), "not a number above 0"),
        (PLAIN_CSV.replace("0.04", "0,04"), "line 3: the extra cell '04' has no heading"),
        (PLAIN_CSV.replace("m5.large", "<b>"), "not a valid name"),
        (
            PLAIN_CSV + "2023-06-01T00:00:00Z,us-east-1a,c5.large,0.12\n",
            "line 4.*ProductDescription",
        ),
        (
            CONTENT_BY_FORMAT["no headings"].replace("0.040000", "n/a"),
            "line 1: the price is missing",
        ),
        (PLAIN_CSV.replace("2023-06-01T06:30:00Z", "#REF!"), "line 3: the time '#REF!'"),
        (CLI_JSON.replace('"Timestamp"', '"Other"', 1), "entry 1: the time is missing"),
        (json.dumps(JSON_OBJECTS[1:3]), "no Linux prices"),
        ('{"Reservations": []}', "not a spot price history"),
        ('{"SpotPriceHistory": [1]}', "must be an object"),
        ("{]", "not JSON"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_invalid_or_ambiguous_price_history_is_reported(tmp_path, content, phrase):
    (tmp_path / "p.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UsageError, match=f"p.csv.*{phrase}"):
        read_prices(tmp_path / "p.csv")


@pytest.mark.parametrize(
    ("cells", "speeds"),
    [
        (["1,234", "5,678.5"], [1234, 5678.5]),
        (["1,234", "1,000,000"], [1234, 1e6]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1.234", "2.000,5"], [1234, 2000.5]),
        (["1.234", "0.567"], [1.234, 0.567]),
        (["1,234", "56"], None),
        (["1.234", "56"], None),
    ],
)
def test_number_separators_are_inferred_per_column_or_rejected(tmp_path, cells, speeds):
    (path := tmp_path / "s.csv").write_text(
        f"Type;Speed\na.b;{cells[0]}\nc.d;{cells[1]}\nTotal;9\n"
    )
    if speeds:
        assert read_speeds(path) == {"a.b": speeds[0], "c.d": speeds[1]}
    else:
        with pytest.raises(UsageError, match=r"decimal (comma|point) or a thousands mark"):
            read_speeds(path)


def test_table_without_rows_is_reported(tmp_path):
    (path := tmp_path / "s.csv").write_text("type,speed\n\n")
    with pytest.raises(UsageError, match=r"s\.csv has headings, but no rows"):
        read_speeds(path)


def test_size_limit_applies_to_file_and_stream(tmp_path, monkeypatch):
    monkeypatch.setattr("spits_optimizer.simulator.readers.table.MAX_FILE_BYTES", 100)
    (tmp_path / "p.csv").write_text(PLAIN_CSV)
    for path in (tmp_path / "p.csv", Path("/dev/zero")):
        with pytest.raises(UsageError, match="past the limit of 100 bytes"):
            read_prices(path)


def test_prior_speed_types_are_case_insensitive(tmp_path):
    resolved = create_scenario(tmp_path, prior_speeds='{"C.FAST" = 2}')
    assert resolved.scenario.prior_speeds == (("c.fast", 2),)


@pytest.mark.parametrize("zone", ["US-EAST-1A", "us-east-1a ", "\x1b[2J"])
def test_non_canonical_zone_name_in_snapshot_is_rejected(zone):
    snapshot = {"instances": [], "prices": [{"type": "c5.large", "zone": zone, "price": 1}]}
    with pytest.raises(UsageError, match=re.escape(f"write {zone!r} as AWS does")):
        parse_snapshot(json.dumps(snapshot).encode(), "s.json")


def test_multi_region_catalog_requires_region(tmp_path):
    rows = "InstanceType,vCPU,OnDemandLinux,Region\n"
    rows += "a.b,2.0,1,us-east-1\na.b,2,3,eu-west-1\nc.d,4,,eu-west-1\n"
    (path := tmp_path / "c.csv").write_text(rows)
    with pytest.raises(UsageError, match=r"eu-west-1, us-east-1\. Choose one with `region`"):
        read_catalog(path, None)
    specs, prices = read_catalog(path, "eu-west-1")
    assert ([spec.vcpus for spec in specs.values()], prices) == ([2, 4], {"a.b": 3})


def test_boot_times_are_read_from_measured_launches(tmp_path):
    table = "machine_start,user_data_end\n"
    table += "2026-01-01T00:00:00Z,2026-01-01T00:00:50Z\n1700000000,1700000070\n"
    assert (
        create_scenario(tmp_path, {"boots.csv": table}, boot='"boots.csv"').mean_boot_seconds == 60
    )
    assert read_boot_times(tmp_path / "boots.csv") == [50, 70]


def test_regions_zone_names_and_zone_ids_have_same_region_id():
    assert {get_region_id(name) for name in ("us-east-1", "us-east-1f", "use1-az4")} == {"use1"}
    assert {get_region_id(name) for name in ("ap-northeast-2a", "apne2-az1")} == {"apne2"}


def test_types_default_to_those_in_every_file(tmp_path):
    files = {
        "speeds.csv": "type,speed\nc.fast,100\nx.unpriced,5",
        "prices.csv": PRICES + "2023-05-01,eu-west-1a,c.fast,9\n",
    }
    resolved = create_scenario(tmp_path, files, region='"us-east-1"', start=None)
    assert resolved.pools == [("c.fast", "us-east-1a"), ("c.fast", "us-east-1b")]
    with pytest.raises(UsageError, match="Choose one `region`"):
        create_scenario(tmp_path, files)


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"wrok": 1}, 'unknown key "wrok". Did you mean "work"?'),
        ({"work": None}, '"work" is missing'),
        ({"work": 1e13}, "past the limit of 90 days"),
        ({"tasks": 0.5}, "tasks: 0.5 is not a whole number"),
        ({"instances": 0}, "instances must be from 1"),
        ({"noise": 3}, "noise must be from 0 to 0.5"),
        ({"boot": 60}, "with a unit"),
        ({"boot": '"20m"'}, "boot_timeout"),
        ({"start": "2019-01-01"}, "from 2023-05-31T00:00:00Z"),
        ({"start": '"June"'}, "not a time"),
        ({"types": '["c.fsat"]'}, '"c.fsat" matches no type with an entry in the catalog'),
        ({"zones": '["us-east-1z"]'}, "the prices have no us-east-1z"),
        ({"capacity": "{nowhere = 1}"}, '"nowhere" is no candidate'),
        ({"quota": 2}, "no candidate type fits"),
        ({"speeds": '"gone.csv"'}, "line 3: speeds: there is no file"),
        ({"spot_advisor": '"speeds.csv"'}, "not JSON"),
        ({"phases": "[{after = 2}]"}, "`after` must be"),
    ],
)
def test_invalid_scenario_setting_is_reported(tmp_path, settings, phrase):
    with pytest.raises(UsageError, match=re.escape(phrase)):
        create_scenario(tmp_path, **settings)


def test_unknown_scenario_is_reported():
    with pytest.raises(UsageError, match="neither a file nor a built-in"):
        load_scenario("papr")
