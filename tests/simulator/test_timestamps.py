from datetime import UTC, datetime

import pytest

from spits import UsageError
from spits_optimizer.simulator.readers.instance_tables import read_boot_times
from spits_optimizer.simulator.readers.prices import read_prices

JUNE_2 = datetime(2023, 6, 2, 0, 30, tzinfo=UTC).timestamp()
JUNE_25 = datetime(2023, 6, 25, 13, 5, tzinfo=UTC).timestamp()


def read_times(directory, texts, header="Type;Zone;Price;Time\n"):
    rows = "".join(f"c5.large;us-east-1a;0,03;{text}\n" for text in texts)
    (path := directory / "prices.csv").write_text(header + rows)
    return read_prices(path)["time"].to_list()


@pytest.mark.parametrize(
    "texts",
    [
        ("6/2/2023 0:30", "6/25/2023 13:05"),
        ("02/06/2023 00:30:00", "25/06/2023 13:05:00,000"),
        ("6/2/23 12:30 AM", "6/25/23 1:05:00\N{NARROW NO-BREAK SPACE}pm"),
        ("02.06.23 00:30", "25.06.23 13:05"),
        ("2. 6. 2023 0.30", "25. 6. 2023 13.05"),
        ("06-02-2023, 12:30 a.m.", "06-25-2023, 1:05 p.m."),
        ("2-Jun-23 0:30", "25 juin 2023 13:05"),
        ("June 2nd, 2023 at 12:30 AM", "Sun, 25 Jun 2023 13:05:00 GMT"),
        ("2023/6/2 0:30", "2023-06-25 1:05 PM"),
        ("6/1/2023 19:30 -05:00", "6/25/2023 18:35 UTC+5:30"),
        ("2023-06-02T00:30:00Z", "25/06/2023 13:05"),
        ("45079,020833", "45102,545139"),
    ],
)
def test_unambiguous_spreadsheet_times_are_parsed(tmp_path, texts):
    assert read_times(tmp_path, texts) == [JUNE_2, JUNE_25]
    assert read_times(tmp_path, texts, header="") == [JUNE_2, JUNE_25]


def test_date_with_equal_day_and_month_is_unambiguous_and_12_pm_is_noon(tmp_path):
    expected = datetime(2023, 6, 6, 12, tzinfo=UTC).timestamp()
    assert read_times(tmp_path, ["6/6/2023 12 PM"]) == [expected]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["6/6/2023", "6/2/2023"], "line 3: the time '6/2/2023' may be 2023-02-06 or 2023-06-02"),
        (["25.06.2023", "6/2/2023"], "line 3: the time '6/2/2023' may be"),
        (["23/06/14", "23/06/25"], "line 2: the time '23/06/14' may be 2014-06-23 or 2023-06-14"),
        (["25/6/2023", "6/25/2023"], "line 3: .* month first, but '25/6/2023' .* day first"),
        (["25/6/2023", "31/6/2023"], "line 3: the time '31/6/2023' is not a clear"),
        (["25/6/2023 13:00 PM"], "line 2: .* is not a clear"),
        (["25/6/2023 25:00"], "line 2: .* is not a clear"),
        (["25/6/2023 13:00 CST"], "line 2: .* is not a clear"),
        (["45079", "3600"], "line 3: the time '3600' is not a clear"),
        (["2023-06-02", "45079"], "line 3: the time '45079' is not a clear"),
    ],
)
def test_ambiguous_or_invalid_time_is_rejected_with_its_line(tmp_path, texts, message):
    with pytest.raises(UsageError, match=message):
        read_times(tmp_path, texts)


def test_suggested_spreadsheet_format_is_accepted(tmp_path):
    with pytest.raises(UsageError, match="yyyy-mm-dd hh:mm:ss"):
        read_times(tmp_path, ["6/2/2023 0:30"])
    assert read_times(tmp_path, ["2023-06-02 00:30:00"]) == [JUNE_2]


def test_non_linux_row_decides_the_field_order(tmp_path):
    texts = ["2/6/2023 0:30;Linux", "25/6/2023 13:05;Windows"]
    assert read_times(tmp_path, texts, header="Type;Zone;Price;Time;OS\n") == [JUNE_2]


def test_boot_times_are_not_read_as_serial_numbers(tmp_path):
    (path := tmp_path / "boots.csv").write_text("start,end\n45000,45050\n")
    with pytest.raises(UsageError, match="'45000' is not a clear"):
        read_boot_times(path)
