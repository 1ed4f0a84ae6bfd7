"""Whatever a file holds, it replays or gives a clear error."""

import io
import json
import subprocess
import sys
from contextlib import suppress

import pytest
from fuzz.mutations import TIME_CAP, byte_edits, corrupted, edited, edits, search
from fuzz.reading import READERS, VALID
from hypothesis import strategies as st

from anabranch import project
from anabranch.recording import RecordingError, read_recording, read_runs, to_json

pytestmark = TIME_CAP


def as_event(seq, part):
    params = {"namespace": part["ns"], "timestamp": 1000 + seq, "data": part["data"]}
    if "interrupts" in part:
        params["interrupts"] = part["interrupts"]
    return json.loads(to_json({"seq": seq, "method": part["type"], "params": params}))


EVENTS = [as_event(seq, part) for seq, part in enumerate(VALID)]
EVENTS[0]["output_keys"] = ["n"]
readers = st.sampled_from(list(READERS))


def as_file(events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


async def replay(reader, data):
    with suppress(RecordingError):
        for recording in read_runs(io.BytesIO(data), named_channels=True):
            await READERS[reader](recording)


async def output(events):
    async with project(read_recording(io.BytesIO(as_file(events)))) as run:
        return await run.output


async def test_the_undamaged_file_is_valid():
    assert (await output(EVENTS))["n"] == 1


def test_damaged_events():
    async def events(reader, changes):
        await replay(reader, as_file(edited(EVENTS, changes)))

    search(events, readers, edits(), cases=120)


def test_damaged_bytes():
    whole = as_file(EVENTS)

    async def file_bytes(reader, changes):
        await replay(reader, corrupted(whole, changes))

    search(file_bytes, readers, byte_edits, cases=80)


def changed(line, seq=None, output_keys=None, **params):
    events = list(EVENTS)
    event = events[line - 1]
    events[line - 1] = {**event, "seq": seq, "output_keys": output_keys}
    events[line - 1]["params"] = {**event["params"], **params}
    return events


BAD = {
    "Line 1 .* 'timestamp'": changed(1, timestamp="noon"),
    "Line 2 .* 'timestamp'": changed(2, timestamp=None),
    "Line 3 .* 'timestamp'": changed(3, timestamp=10**400),
    "Line 1 .* 'output_keys'": changed(1, output_keys="n"),
    "Line 1 .* 'graph_name'": changed(1, data={"event": "started", "graph_name": 7}),
    "Line 2 .* form that 'values' has": changed(2, interrupts="why?"),
    "Line 2 .* 'namespace'": changed(2, namespace=[[]]),
    "Line 2 .* 'seq'": changed(2, seq="1"),
    "Line 10 .* repeated": [*EVENTS[:9], *EVENTS[8:]],
    "Line 10 .* out of order": [*EVENTS[:8], EVENTS[9], EVENTS[8], *EVENTS[10:]],
}


@pytest.mark.parametrize("problem", BAD)
async def test_the_error_names_the_line_and_the_cause(problem):
    with pytest.raises(RecordingError, match=problem):
        await output(BAD[problem])


@pytest.mark.parametrize("odd", [{"tool_calls": 7}, {"content": [{"type": "text"}]}, {"id": []}])
async def test_what_only_looks_like_a_message_stays_a_dict(odd):
    data = {"n": {"type": "ai", "id": "m", "content": "", "tool_calls": [], **odd}}
    assert await output(changed(len(EVENTS) - 1, data=data, interrupts=[])) == data


def test_the_command_says_what_is_wrong():
    command = [sys.executable, "-m", "anabranch", "replay", "-"]
    data = as_file(changed(1, timestamp="noon"))
    done = subprocess.run(command, input=data, capture_output=True, check=False)
    assert done.returncode == 2
    assert done.stderr.startswith(b"anabranch: Line 1 of the recording needs a 'timestamp'")
