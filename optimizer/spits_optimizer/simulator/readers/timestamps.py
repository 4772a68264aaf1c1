"""Parsing a column of timestamps: ISO 8601, Unix times, and the formats of spreadsheets."""

import polars as pl

_MONTH_PREFIXES = (  # English, French, German, Italian, Portuguese and Spanish
    "JAN JÄN ENE GEN",
    "FEB FÉV FEV",
    "MAR MÄR MRZ",
    "APR AVR ABR",
    "MAY MAI MAG",
    "JUN JUIN GIU",
    "JUL JUIL LUG",
    "AUG AOÛ AGO",
    "SEP SET",
    "OCT OKT OTT OUT",
    "NOV",
    "DEC DÉC DEZ DIC",
)
_MONTH_NUMBERS = {
    prefix: number
    for number, prefixes in enumerate(_MONTH_PREFIXES, 1)
    for prefix in prefixes.split()
}
_MONTH_NAME = rf"(?:{'|'.join(_MONTH_NUMBERS)})[A-ZÀ-Ü]*"
_ORDINAL = "(?:ST|ND|RD|TH)?"
SPREADSHEET_PATTERN = (
    r"^(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? )?"
    rf"(?P<first>[0-9]{{1,4}}|{_MONTH_NAME}){_ORDINAL}(?P<separator>[-/. ]) ?"
    rf"(?P<second>[0-9]{{1,2}}|{_MONTH_NAME}){_ORDINAL}[-/., ]{{1,2}}"
    r"(?P<third>[0-9]{4}|[0-9]{1,2})\.?"
    r"(?:(?:T|,? (?:AT )?)(?P<hour>[0-9]{1,2})"
    r"(?:[:.](?P<minute>[0-5][0-9])(?:[:.](?P<seconds>[0-5][0-9](?:[.,][0-9]+)?))?)?"
    r" ?(?:(?P<meridiem>[AP])\.? ?M\.?)?)?"
    r" ?(?:Z|UTC|GMT)?"
    r"(?:(?P<sign>[+-])(?P<offset_hours>[01]?[0-9]):?(?P<offset_minutes>[0-5][0-9])?)?$"
)
"""Matches an uppercase date of three fields, with an optional time and UTC offset."""

_SECONDS_PER_DAY = 86_400
_SERIAL_NUMBER_OF_EPOCH = 25_569
_SERIAL_NUMBER_RANGE = (40_000, 60_000)  # 2009, when spot instances began, to 2064
_ISO_ADVICE = "in a spreadsheet, give the column the format yyyy-mm-dd hh:mm:ss"


class TimestampError(ValueError):
    """The message is a predicate whose subject is the cell `text`."""

    def __init__(self, text: str, message: str) -> None:
        super().__init__(message)
        self.text = text


def parse_timestamps(texts: pl.Series, allow_serial_numbers: bool) -> pl.DataFrame:
    """Return the distinct `texts`, as `text`, with their Unix times, as `time`.

    A time without an offset is UTC. Raises TimestampError for an invalid or ambiguous text.
    """
    frame = texts.drop_nulls().unique(maintain_order=True).to_frame("text")
    frame = frame.with_columns(time=_parse_iso_or_unix(frame["text"]))
    if frame["time"].has_nulls():
        parsed = _parse_spreadsheet_dates(frame.filter(pl.col("time").is_null()).select("text"))
        frame = frame.update(parsed, on="text")
    if allow_serial_numbers and frame["time"].null_count() == frame.height:
        frame = frame.with_columns(time=_parse_serial_number(pl.col("text")))
    if (invalid := frame.filter(pl.col("time").is_null())).height:
        message = "is not a clear date and time; write it as 2023-06-01T12:00:00Z"
        raise TimestampError(invalid["text"][0], message)
    return frame


def _parse_iso_or_unix(cells: pl.Series) -> pl.Series:
    unix = cells.str.extract(r"^([0-9]{10}(\.[0-9]+)?)$").cast(pl.Float64)
    seconds = unix.fill_null(cells.str.extract(r"^([0-9]{13})$").cast(pl.Float64) / 1000)
    text = cells.set(~cells.str.contains(r"^\d{4}-"), None).str.to_uppercase()
    text = text.str.replace(r"^(\S{10}) ", "${1}T")
    text = text.str.replace(r" ?(Z|UTC|GMT)$", "").str.replace(r" ([+-])", "${1}")
    for time_format in ("%FT%T%.f", "%FT%T%.f%#z", "%FT%R", "%FT%R%#z", "%F"):
        text = text.set(seconds.is_not_null(), None)
        parsed = text.str.to_datetime(time_format, time_zone="UTC", strict=False, cache=False)
        seconds = seconds.fill_null(parsed.dt.epoch("ms") / 1000)
    return seconds


def _parse_serial_number(cell: pl.Expr) -> pl.Expr:
    days = cell.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    seconds = ((days - _SERIAL_NUMBER_OF_EPOCH) * _SECONDS_PER_DAY).round()
    return pl.when(days.is_between(*_SERIAL_NUMBER_RANGE)).then(seconds)


def _parse_spreadsheet_dates(frame: pl.DataFrame) -> pl.DataFrame:
    text = pl.col("text").str.to_uppercase().str.replace_all(r"\s+", " ")
    frame = frame.with_columns(fields=text.str.extract_groups(SPREADSHEET_PATTERN)).unnest("fields")
    frame = frame.drop_nulls("first")
    # A history has many times but few dates, so the field order is decided on the dates alone.
    keys = ["first", "second", "third", "separator"]
    dates = frame.unique(keys, keep="first", maintain_order=True).select("text", *keys)
    dates = dates.with_columns(
        year_first=_build_date("first", "second", "third"),
        day_first=_build_date("third", "second", "first"),
        month_first=_build_date("third", "first", "second"),
        is_numeric=(pl.col("first") + pl.col("second")).str.contains("^[0-9]+$"),
        has_leading_year=pl.col("first").str.contains("^[0-9]{4}$"),
    )
    # Rows in another format may come from another locale, so each format is decided separately.
    groups = dates.partition_by("separator", "is_numeric", "has_leading_year") or [dates]
    dates = pl.concat(group.select(*keys, date=_choose_field_order(group)) for group in groups)
    time = pl.col("date").dt.epoch("s") + _build_time_of_day()
    return frame.join(dates, on=keys).select("text", time=time)


def _choose_field_order(dates: pl.DataFrame) -> pl.Expr:
    """Return the one interpretation that fits all `dates`, which have the same format."""
    year_first, day_first, month_first = map(pl.col, ("year_first", "day_first", "month_first"))
    if dates["has_leading_year"].all():
        return year_first
    if not dates["is_numeric"].any():
        return pl.coalesce(day_first, month_first)
    only_day_first = dates.filter(day_first.is_not_null() & month_first.is_null())["text"]
    only_month_first = dates.filter(month_first.is_not_null() & day_first.is_null())["text"]
    if len(only_day_first) and len(only_month_first):
        raise TimestampError(
            only_month_first[0],
            f"has the month first, but {only_day_first[0]!r} in the same column has the day "
            "first; write both as 2023-06-01T12:00:00Z",
        )
    chosen = month_first if len(only_month_first) else day_first
    alternatives = [] if len(only_day_first) or len(only_month_first) else [month_first]
    # 23/06/14 and 23/06/25 are more likely two days of 2023 than days of 2014 and 2025.
    is_shorter = (year_first.max() - year_first.min()) < (chosen.max() - chosen.min())
    if dates.select(is_shorter & ~year_first.has_nulls()).item():
        alternatives.append(year_first)
    for alternative in alternatives:
        ambiguous = dates.filter(chosen != alternative).select("text", chosen, alternative)
        if ambiguous.height:
            text, date, other_date = ambiguous.row(0)
            raise TimestampError(
                text,
                f"may be {date} or {other_date}, and no other row decides it; write the dates in "
                f"that format ({_ISO_ADVICE})",
            )
    return chosen


def _build_date(year_column: str, month_column: str, day_column: str) -> pl.Expr:
    """Return the date, or null if these columns do not form one."""
    year = pl.col(year_column).str.replace(r"^([0-9]{2})$", "20${1}").str.extract("^([0-9]{4})$")
    month_prefix = pl.col(month_column).str.extract(f"^({'|'.join(_MONTH_NUMBERS)})")
    month_number = month_prefix.replace_strict(_MONTH_NUMBERS, default=None).cast(pl.String)
    month = pl.coalesce(month_number, pl.col(month_column))
    text = pl.concat_str(year, month, pl.col(day_column), separator="-")
    return text.str.to_date("%Y-%m-%d", strict=False)


def _build_time_of_day() -> pl.Expr:
    """Return the seconds since midnight UTC, or null for an invalid time."""
    hour, minute, seconds, offset_hours, offset_minutes = (
        pl.col(name).str.replace(",", ".", literal=True).cast(pl.Float64).fill_null(0)
        for name in ("hour", "minute", "seconds", "offset_hours", "offset_minutes")
    )
    meridiem = pl.col("meridiem")
    is_bare_hour = pl.col("hour").is_not_null() & pl.col("minute").is_null()
    hour = (
        pl.when(meridiem.is_null() & (hour < 24) & ~is_bare_hour)
        .then(hour)
        .when(meridiem.is_not_null() & hour.is_between(1, 12))
        .then(hour % 12 + pl.when(meridiem == "P").then(12).otherwise(0))
    )
    offset_sign = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    offset_seconds = offset_sign * (offset_hours * 3600 + offset_minutes * 60)
    return hour * 3600 + minute * 60 + seconds - offset_seconds
