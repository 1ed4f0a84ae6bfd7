from email.utils import formatdate
from time import time
from types import SimpleNamespace

import anyio
import pytest
from support import State, collect

from anabranch import START, RetryPolicy, StateGraph


def at_once(**options):
    return RetryPolicy(initial_interval=0, **options)


def http_error(status, headers=None):
    error = Exception(status)
    error.response = SimpleNamespace(status_code=status, headers=headers)
    return error


def flaky(errors, policy):
    """A graph whose node takes errors off the list and raises them."""

    def node(state):
        if errors:
            raise errors.pop(0)
        return {"log": ["done"]}

    return StateGraph(State).add_node(node, retry_policy=policy).add_edge(START, "node").compile()


async def test_only_the_attempt_that_succeeds_writes():
    graph = flaky([ConnectionError(), TimeoutError()], at_once())
    async with graph.stream_events({}) as run:
        assert await collect(run.updates) == [{"node": {"log": ["done"]}}]
        assert await run.output == {"log": ["done"]}


@pytest.mark.parametrize(
    ("error", "policy", "attempts"),
    [
        (ConnectionError(), None, 1),
        (ConnectionError(), at_once(), 3),
        (ConnectionError(), at_once(max_attempts=5), 5),
        (KeyError(), at_once(), 1),
        (http_error(503), at_once(), 3),
        (http_error(429), at_once(), 3),
        (http_error(401), at_once(), 1),
        (KeyError(), at_once(retry_on=LookupError), 3),
        (KeyError(), at_once(retry_on=[OSError, KeyError]), 3),
        (KeyError(), at_once(retry_on=lambda error: False), 1),
        (KeyError(), [at_once(), at_once(retry_on=KeyError, max_attempts=2)], 2),
    ],
)
async def test_the_policy_decides_how_many_attempts(error, policy, attempts):
    errors = [error] * 9
    with pytest.raises(type(error)) as raised:
        await flaky(errors, policy).ainvoke({})
    assert raised.value is error
    assert 9 - len(errors) == attempts


def test_delays_grow_up_to_the_limit():
    policy = RetryPolicy(initial_interval=1, backoff_factor=3, max_interval=10, jitter=False)
    assert [policy.delay_after(n) for n in (1, 2, 3, 4, 10_000)] == [1, 3, 9, 10, 10]
    assert 1 <= RetryPolicy(initial_interval=1).delay_after(1) <= 2


async def test_the_wait_between_attempts_can_be_cancelled():
    attempts = []

    async def node(state):
        attempts.append(state)
        raise ConnectionError

    builder = StateGraph(State).add_node(node, retry_policy=RetryPolicy(initial_interval=100))
    async with anyio.create_task_group() as group:
        group.start_soon(builder.add_edge(START, "node").compile().ainvoke, {})
        await anyio.wait_all_tasks_blocked()
        group.cancel_scope.cancel()
    assert len(attempts) == 1


@pytest.mark.parametrize(
    "options",
    [{"max_attempts": 0}, {"initial_interval": -1}, {"max_interval": "1"}, {"retry_on": "OSError"}],
)
def test_a_bad_policy_names_its_argument(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        RetryPolicy(**options)


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "1500"}, 1.5),
        *(({"retry-after": odd}, 0.5) for odd in ("soon", "-1", "nan", "inf", formatdate(0))),
        ({"retry-after": "129"}, None),
    ],
)
def test_the_wait_is_the_one_that_the_server_asks_for(headers, wait):
    assert RetryPolicy(jitter=False).delay_after(1, http_error(429, headers)) == wait


def test_the_server_may_name_a_date():
    error = http_error(503, {"retry-after": formatdate(time() + 100, usegmt=True)})
    assert 40 < RetryPolicy().delay_after(1, error) <= 100


async def test_the_server_says_whether_and_when_to_retry():
    asked = http_error(400, {"x-should-retry": "true", "retry-after-ms": "1"})
    with anyio.fail_after(20):
        state = await flaky([asked], RetryPolicy(initial_interval=100)).ainvoke({})
    assert state["log"] == ["done"]
    with pytest.raises(Exception, match="500"):
        await flaky([http_error(500, {"x-should-retry": "false"})], at_once()).ainvoke({})
