import pytest

from anabranch import StreamChannel, StreamTransformer
from anabranch.testing import atransform, event, transform


class Inverse(StreamTransformer):
    routed_methods = ("custom",)

    def init(self):
        self.out = StreamChannel()
        return {"inverse": self.out, "label": "plain"}

    async def aprocess(self, event):
        self.out.push(1 / event["params"]["data"])
        return False


EVENTS = [event("custom", 2), event("custom", 4, ["child:1"]), event("values", {"n": 1})]


async def test_from_an_async_test():
    result = await atransform(Inverse, EVENTS)
    assert (result["inverse"], result["label"], result.output) == ([0.5, 0.25], "plain", {"n": 1})
    assert {logged["method"] for logged in result.events} == {"lifecycle", "values"}


def test_from_a_sync_test_with_more_than_a_run_would_keep():
    result = transform(Inverse, [event("custom", 1)] * 10_001)
    assert result["inverse"] == result["custom"] == [1] * 10_001


def test_a_recorded_log_replays():
    recorded = transform(Inverse, EVENTS).events
    assert transform(Inverse, recorded)["values"] == [{"n": 1}]


def test_a_failure_is_raised():
    with pytest.raises(ZeroDivisionError):
        transform(Inverse, [event("custom", 0)])
    with pytest.raises(TypeError, match="list of segments"):
        event("custom", 1, "child")
