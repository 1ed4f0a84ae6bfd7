"""Reads the JSON of a chat request, with a 422 that names any field of the wrong type."""

from collections.abc import Iterator, Mapping
from typing import Any

from starlette.exceptions import HTTPException

_KINDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


class Fields:
    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values = values
        self._path = path

    def invalid(self, key: str, problem: str) -> HTTPException:
        return HTTPException(422, f"`{self._path}{key}` {problem}.")

    def need(self, key: str, kind: type) -> Any:
        if not isinstance(self.values.get(key), kind):
            raise self.invalid(key, f"must be {_KINDS[kind]}")
        return self.values[key]

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.need(key, kind)

    def id(self, key: str) -> str:
        value: str = self.need(key, str)
        if not value:
            raise self.invalid(key, "must not be empty")
        return value

    def choice(self, key: str, *choices: str) -> str:
        if self.values.get(key) not in choices:
            raise self.invalid(key, f"must be one of: {', '.join(choices)}")
        return self.id(key)

    def object(self, key: str) -> "Fields":
        return Fields(self.get(key, dict, {}), f"{self._path}{key}.")

    def objects(self, key: str) -> Iterator["Fields"]:
        for index, item in enumerate(self.get(key, list, ())):
            if not isinstance(item, dict):
                raise self.invalid(f"{key}[{index}]", "must be an object")
            yield Fields(item, f"{self._path}{key}[{index}].")
