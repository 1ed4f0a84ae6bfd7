"""Events as JSON, and runs as files of JSON Lines that can be replayed."""

from anabranch.recording._decoding import from_json
from anabranch.recording._encoding import to_json
from anabranch.recording._lines import RecordingError
from anabranch.recording._replay import Recording, read_recording, read_runs
from anabranch.recording._writing import arecord, record, to_line

__all__ = [
    "Recording",
    "RecordingError",
    "arecord",
    "from_json",
    "read_recording",
    "read_runs",
    "record",
    "to_json",
    "to_line",
]
