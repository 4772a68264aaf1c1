import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from spits.store import segments
from spits.store.segments import SegmentLog, SegmentRecord

frame_lists = st.lists(st.lists(st.binary(max_size=40), max_size=3), min_size=1, max_size=5)


def write_log(directory, record_frames):
    log, end_offsets = SegmentLog(directory), []
    records = [
        SegmentRecord((index, index + 1), [index / 2], frames)
        for index, frames in enumerate(record_frames)
    ]
    for record in records:
        log.append_record(record)
        end_offsets.append(max(directory.iterdir()).stat().st_size)
    log.close()
    return records, end_offsets


@settings(max_examples=60)
@given(frame_lists, st.data())
def test_truncated_log_keeps_intact_records_and_accepts_appends(record_frames, data):
    with tempfile.TemporaryDirectory() as name:
        records, end_offsets = write_log(directory := Path(name), record_frames)
        [segment], truncated_size = directory.iterdir(), data.draw(st.integers(0, end_offsets[-1]))
        segment.write_bytes(segment.read_bytes()[:truncated_size])
        later_records, _ = write_log(directory, [[b"later"]])
        intact_records = [
            record
            for record, end in zip(records, end_offsets, strict=True)
            if end <= truncated_size
        ]
        assert list(SegmentLog(directory).iter_records()) == intact_records + later_records


@settings(max_examples=60)
@given(frame_lists, st.data())
def test_bit_flip_never_yields_corrupt_record(record_frames, data):
    with tempfile.TemporaryDirectory() as name:
        records, end_offsets = write_log(directory := Path(name), record_frames)
        [segment], byte_offset = directory.iterdir(), data.draw(st.integers(0, end_offsets[-1] - 1))
        content = bytearray(segment.read_bytes())
        content[byte_offset] ^= 1 << data.draw(st.integers(0, 7))
        segment.write_bytes(content)
        damaged_index = sum(end <= byte_offset for end in end_offsets)
        assert list(SegmentLog(directory).iter_records()) in (
            records[:damaged_index],
            records[:damaged_index] + records[damaged_index + 1 :],
        )


def test_long_log_spans_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "_SEGMENT_BYTES", 100)
    records, _ = write_log(tmp_path, [[bytes(90)]] * 12)
    assert len(list(tmp_path.iterdir())) == 12
    assert list(SegmentLog(tmp_path).iter_records()) == records
