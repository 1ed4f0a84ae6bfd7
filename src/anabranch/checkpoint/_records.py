"""The body of a record: a JSON object that starts with a version and ends with a checksum."""

import json
from collections.abc import Mapping
from typing import Any
from zlib import crc32

from anabranch._protocol.errors import CheckpointError
from anabranch.checkpoint._saver import Record

_VERSION = 2
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def damaged(problem: str) -> CheckpointError:
    return CheckpointError(f"A stored record is damaged: {problem}.")


def make_record(path: str, fields: Mapping[str, Any], *, base: bool = False) -> Record:
    start = _to_json({"v": _VERSION, **fields})[:-1]
    return Record(path, start + _ending(path, start, base), base)


def read_body(record: Record) -> dict[str, Any]:
    """The fields that were given to `make_record`."""
    path, text, base = record
    if not isinstance(path, str) or not isinstance(text, str):
        raise damaged("its path or its body is not text")
    try:
        body = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(f"its body is not JSON ({error})") from error
    if type(body) is not dict or type(version := body.pop("v", None)) is not int or version < 1:
        raise damaged("it has no format version")
    if version > _VERSION:
        raise CheckpointError(
            f"This thread has format version {version}, and this anabranch reads up to "
            f"{_VERSION}. Upgrade anabranch."
        )
    if "crc" in body:
        del body["crc"]
        if not text.endswith(_ending(path, text[:-_ENDING_LENGTH], base)):
            raise damaged("its checksum does not match")
    return body


def is_version_1(record: Record) -> bool:
    return not record.body.startswith(f'{{"v":{_VERSION},')


def _ending(path: str, start: str, base: bool) -> str:
    covered = f"{path} {base:d} {start}".encode(errors="surrogatepass")
    return f',"crc":"{crc32(covered):08x}"}}'


_ENDING_LENGTH = len(_ending("", "", False))
