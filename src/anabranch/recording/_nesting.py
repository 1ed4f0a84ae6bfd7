"""The limit on nesting, which writing and reading share."""

import re
from itertools import accumulate

MAX_DEPTH = 200
_BRACKET = re.compile(r"[\[\]{}]")
_STEP = {"[": 1, "{": 1, "]": -1, "}": -1}


def too_deep(json_text: str) -> bool:
    if len(json_text) <= MAX_DEPTH or json_text.count("[") + json_text.count("{") <= MAX_DEPTH:
        return False
    between_strings = json_text.replace("\\\\", "").replace('\\"', "").split('"')[::2]
    steps = map(_STEP.__getitem__, _BRACKET.findall("".join(between_strings)))
    return max(accumulate(steps), default=0) > MAX_DEPTH
