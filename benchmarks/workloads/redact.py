"""Tokens behind `redact`, against LangGraph with no redaction."""

from functools import partial
from itertools import cycle, islice

import anabranch
from benchmarks.graphs import single
from benchmarks.harness import Workload
from benchmarks.workloads import V3
from benchmarks.workloads.events import v3_tokens

TITLE = "Redaction"
REDACT = anabranch.redact(r"sk-[A-Za-z0-9]{20,}", r"[\w.+-]+@[\w-]+\.[\w.]+", r"\d{3}-\d\d-\d{4}")
TEXTS = {
    "prose": "She| asks| us| to| write| to| ann|@ex|ample|.org| by| Friday|.\n",
    "code": "def| task|_key|(self|,| n|=10|24|):\n|    return| self|.keys|[n| -| 1|]\n",
    "unbroken text": "QUJD|ZGVm|MTIz|eHl6",
}


async def redacted_tokens(size, text):
    """Counts the tokens written, since those that arrive are cut differently."""
    tokens = list(islice(cycle(text.split("|")), size))

    async def node(state):
        async with anabranch.stream_message() as reply:
            for token in tokens:
                await reply.text(token)

    async with single(anabranch, node).stream_events({}, transformers=[REDACT]) as run:
        arrived = [piece async for message in run.messages async for piece in message.text]
    expected = "".join(tokens).replace("ann@example.org", "[REDACTED]")
    return size if "".join(arrived) == expected else 0


WORKLOADS = [
    Workload(
        f"Tokens of {name}, three patterns redacted",
        10_000,
        partial(redacted_tokens, text=text),
        {V3: v3_tokens},
        goals={V3: 5},
    )
    for name, text in TEXTS.items()
]
