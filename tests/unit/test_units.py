import pytest
from hypothesis import given
from hypothesis import strategies as st

from spits import UsageError
from spits.units import format_duration, format_quantity, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("5m", 300), (" 2H ", 7200), ("1h 30m", 5400), ("1.5d", 129600), ("250ms", 0.25)],
)
def test_parse_duration_accepts_common_notations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "10", "-5s", "5 minutes", "1,5h", "m"])
def test_parse_duration_rejects_malformed_text(text):
    with pytest.raises(UsageError, match="not a duration"):
        parse_duration(text)


@given(st.floats(0, 1e7))
def test_formatted_duration_round_trips(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.01, abs=0.001)


def test_format_quantity_keeps_three_significant_digits():
    formatted = [format_quantity(value) for value in (0, 0.5, 999.4, 999.6, 4.214e9)]
    assert formatted == ["0", "0.5", "999", "1k", "4.21G"]
