"""Proof that the chats can fail: break each promise in turn, and see it caught.

These alone reach into private code, as they must in order to break it.
"""

import anyio
import pytest

from anabranch._engine.leftovers import Leftovers
from anabranch._protocol import endings
from anabranch._tools import node
from anabranch.history import NEVER_RAN
from anabranch.integrations import _requests
from anabranch.integrations.anthropic import _request
from anabranch.integrations.openai import _chat_request, _responses_request
from conversations.agents import Agent
from conversations.ledger import Fault
from conversations.player import play


def sends_no_error_results(patch):
    def turns(*given):
        return [message for message in _requests.history(*given) if message.status != "error"]

    for module in (_chat_request, _responses_request, _request):
        patch(module, "history", turns)


def runs_every_call_again(patch):
    async def answer(setting, call, ledger, real=node.answer_once):
        if "result" in ledger.recall():
            await ledger.note()
        return await real(setting, call, ledger)

    patch(node, "answer_once", answer)


def settles_without_results(patch):
    patch(Leftovers, "_finished_results", lambda self, calls: (None for _ in calls))


def says_that_nothing_ran(patch):
    patch(Leftovers, "_fate", lambda self, *evidence: NEVER_RAN)


def trusts_flawed_replies(patch):
    patch(endings, "FLAWS", {})


@pytest.mark.parametrize(
    ("mutate", "kind"),
    [
        (sends_no_error_results, "refused"),
        (runs_every_call_again, "repeated"),
        (settles_without_results, "forgotten"),
        (says_that_nothing_ran, "untrue"),
        (trusts_flawed_replies, "forbidden"),
    ],
)
def test_a_broken_promise_is_caught(mutate, kind, monkeypatch):
    mutate(monkeypatch.setattr)
    for seed in range(60):
        try:
            anyio.run(play, seed, Agent)
        except Fault as fault:
            if fault.kind == kind:
                assert f"ANABRANCH_CHAT_SEED={seed}," in fault.__notes__[0]
                assert "\n  send ask0" in fault.__notes__[0]
                return
    pytest.fail(f"No chat found anything {kind}.")
