"""The user: picks each step of a chat at random, plays it, and has the ledger judge the outcome."""

from contextlib import suppress
from itertools import count
from random import Random

import anyio
from provider_rules import RULES

from conversations.clients import Busy, InProcess, Request, text_of
from conversations.ledger import Ledger
from conversations.provider import WORD
from conversations.world import HOLDS, Cut, World

STEPS = 6
_MOMENTS = {"event": 40, "chunk": 18, "before effect": 2, "after effect": 2, "write": 8}
"""With about how many of each a run has."""


async def play(seed, make_agent, make_client=InProcess):
    """One chat. Gives its steps, which a failure also carries as a note, with the seed."""
    api, world = list(RULES)[seed % len(RULES)], World(Ledger())
    agent = make_agent(api, world, Random(f"provider {seed}"))
    player = Player(agent, world, [make_client(agent), make_client(agent)], Random(seed))
    try:
        for _ in range(STEPS):
            await player.step()
        await player.step(player.send, plain=True)  # its request shows all that went before
    except Exception as error:
        error.add_note("\n  ".join([f"ANABRANCH_CHAT_SEED={seed}, on {api}:", *player.steps]))
        raise
    return player.steps


class Player:
    def __init__(self, agent, world, clients, chance):
        self.agent, self.world, self.ledger, self.chance = agent, world, world.ledger, chance
        self.client, self.other = clients
        self.steps = []
        self._pauses = {}
        """By checkpoint, the thread and the calls as they were when it first asked."""
        self._numbers = count(len(self.ledger.calls))

    async def step(self, move=None, *, plain=False, cut=None):
        chance = self.chance
        if not plain and chance.random() < 0.15:
            self.client, self.other = self.other, self.client
            self.steps.append("switch clients")
        before = await self.client.view()
        move = move or chance.choice(self._moves(before))
        if move != self.send:  # a stale page can still send
            self.client.catch_up(before)
        request = move(before)
        if request.checkpoint:
            before, _ = self._pauses[request.checkpoint]
        elif not plain:
            cut = self._cut()
        if not (self.agent.native or request.message):
            self.ledger.doubt_all_but(self.agent.task_results | _settled(self.ledger, before))
        self.world.begin(cut)
        self.agent.provider.begin(reliable=plain)
        self.steps.append(f"{move.__name__} {_summary(request, before)}")
        with anyio.fail_after(20):
            error, heard = await self._run(request)
            await self.client.quiet()
        if self.world.was_cut:
            self.steps.append(f"{cut.how} at {cut.moment} {cut.count}")
        if self.agent.provider.broke:
            self.steps.append("the provider's stream broke")
        if self.world.dead:
            self.client.restart()
            for ref in before.questions if move == self.edit_arguments else ():
                self.ledger.calls[ref].may_ask_again = True
        # LangGraph can cancel a task between a tool's return and its report.
        if self.world.dead or (self.world.was_cut and not self.agent.native):
            self.ledger.doubt_all_but(self.ledger.stored)
        after = await self.client.view()
        self._judge(request, before, after, error, heard)
        if after.questions and not (self.world.was_cut or request.answers):
            self._pauses.setdefault(after.checkpoint, (after, self.ledger.remember()))

    # Moves

    def _moves(self, view):
        trusted = self.client.trusted
        moves = [self.ignore if view.questions else self.send] * 3
        if view.asked:
            moves += self.edit_message, self.regenerate
        if view.questions:
            moves += [self.approve, self.approve, self.approve, self.decline] * 2
            if trusted and self.agent.native:
                moves += [self.edit_arguments] * 3
                moves += [self.strike_out] * 3 * (len(_last_reply(view)["tool_calls"]) > 1)
        if trusted and self.agent.native and self._pauses.keys() - {view.checkpoint}:
            moves += [self.answer_again] * 2
        if view.unfinished and trusted:
            moves += [self.carry_on] * (1 if view.questions else 3)
        return moves

    def send(self, view):
        return Request(self._message())

    def ignore(self, view):
        return self.send(view)

    def carry_on(self, view):
        return Request()

    def edit_message(self, view):
        position = self.chance.randrange(len(view.asked))
        return self._go_back(view, position, self._message()["content"])

    def regenerate(self, view):
        return self._go_back(view, len(view.asked) - 1, text_of(view.asked[-1]))

    def approve(self, view):
        return self._answer(view, True)

    def decline(self, view):
        return self._answer(view, False)

    def edit_arguments(self, view):
        reply, chosen = _last_reply(view), self.chance.choice(sorted(view.questions))
        amount = self.chance.randint(6, 99)
        calls = [
            call | {"args": {"ref": chosen, "amount": amount}} if call["id"] == chosen else call
            for call in reply["tool_calls"]
        ]
        return self._answer(view, True, chosen, reply | {"tool_calls": calls})

    def strike_out(self, view):
        reply, chosen = _last_reply(view), self.chance.choice(sorted(view.questions))
        calls = [call for call in reply["tool_calls"] if call["id"] != chosen]
        return self._answer(view, True, chosen, reply | {"tool_calls": calls})

    def answer_again(self, view):
        checkpoint = self.chance.choice([key for key in self._pauses if key != view.checkpoint])
        paused, calls = self._pauses[checkpoint]
        self.ledger.fork(calls)
        return self._answer(paused, self.chance.random() < 0.5)._replace(checkpoint=checkpoint)

    def _message(self):
        text = f"ask{next(self._numbers)}"
        return {"type": "human", "id": f"id-{text}", "content": text}

    def _go_back(self, view, position, text):
        self.ledger.abandon({text_of(message) for message in view.asked[position:]})
        message = {"type": "human", "id": view.asked[position]["id"], "content": text}
        return Request(message, goes_back=True)

    def _answer(self, view, verdict, chosen=None, edited=None):
        """Answers the chosen question, and maybe others. An end user's client answers all."""
        chosen, answers = chosen or self.chance.choice(sorted(view.questions)), {}
        amounts = {
            c["id"]: c["args"]["amount"] for c in (edited or _last_reply(view))["tool_calls"]
        }
        for ref in sorted(view.questions):
            if ref == chosen or not self.client.trusted or self.chance.random() < 0.7:
                call = self.ledger.calls[ref]
                if call.verdict is None:  # an answer that was cut off may have been stored
                    call.verdict = verdict if ref == chosen else self.chance.random() < 0.7
                answers[view.questions[ref]] = call.verdict
                if call.verdict and ref in amounts:
                    call.approved_amounts.add(amounts[ref])
        return Request(answers=answers, edited_reply=edited)

    # Running

    def _cut(self):
        chance = self.chance
        if chance.random() < 0.35:
            return None
        moment = chance.choice([*_MOMENTS, "after effect"])
        hows = ["stop", "leave", "kill"]
        hows += ["take over"] * (self.client.can_take_over and moment in HOLDS)
        return Cut(chance.choice(hows), moment, chance.randrange(_MOMENTS[moment]))

    async def _run(self, request):
        """Gives the run's error, and the words that the user read."""
        world, due, heard, error = self.world, anyio.Event(), set(), None
        reading, intrudes = anyio.CancelScope(), self.chance.random() < 0.3

        def saw(text):
            if world.dead:
                return False
            heard.update(WORD.findall(text))
            if world.passes("event"):
                due.set()
            return True

        async def watch():
            await anyio.to_thread.run_sync(world.reached.wait)
            due.set()

        async def cut_in():
            await due.wait()
            if not world.was_cut:
                return
            if world.cut.how == "take over":
                request = Request(self._message(), takes_over=True)
                failed = await self.other.run(request, bool)
                self.ledger.expect(not failed or self.agent.provider.broke, "stuck", str(failed))
                return
            if intrudes and world.cut.moment in HOLDS and not world.dead:
                await self._intrude()
            await self.client.stop() if world.cut.how == "stop" else reading.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            group.start_soon(cut_in)
            try:
                with reading:
                    error = await self.client.run(request, saw)
            finally:
                world.reached.set()
        return error, heard

    async def _intrude(self):
        """A second client sends while the run has the thread, and is turned away."""
        # LangGraph's savers take no claims, so only the server keeps its runs apart.
        guarded = self.agent.native or not isinstance(self.client, InProcess)
        if guarded:
            self.steps.append("intrude")
            with suppress(Busy):
                error = await self.other.run(Request(self._message()), bool)
                self.ledger.expect(False, "forbidden", f"a second run got in, with error {error}")

    # Judging

    def _judge(self, request, before, after, error, heard):
        ledger, world, broke = self.ledger, self.world, self.agent.provider.broke
        expect = ledger.expect
        expect(not error or broke or world.dead, "stuck", f"the run failed: {error!r}")
        ledger.check_kept(after.results, "the thread")
        if self.agent.native and not world.dead and not request.goes_back:
            lost = heard - _words(after) - _words(before)
            expect(not lost, "forgotten", f"the user read {lost}, which the thread lacks")
        if request.message and not request.goes_back:
            lost = _words(before) - _words(after)
            expect(not lost, "forgotten", f"a new message pushed out {lost}")
        if not (world.was_cut or broke):
            self._judge_whole_run(request, before, after)
        ledger.raise_first()

    def _judge_whole_run(self, request, before, after):
        expect = self.ledger.expect
        expect(after.questions or not after.unfinished, "stuck", "the run ended half way")
        if message := request.message:
            ids = [asked["id"] for asked in before.asked]
            kept = before.asked[: ids.index(message["id"])] if request.goes_back else before.asked
            *earlier, last = map(text_of, after.asked)
            whole = earlier[: len(kept)] == [*map(text_of, kept)] and last == message["content"]
            expect(whole, "forgotten", f"the user's messages are now {[*earlier, last]}")
        made = {call["id"] for m in after.messages for call in m.get("tool_calls", ())}
        unanswered = made - after.results.keys()
        expect(after.questions or not unanswered, "stuck", f"the thread has open {unanswered}")
        for ref, question in before.questions.items():
            call = self.ledger.calls[ref]
            if question in (request.answers or {}) and ref in made and not call.may_ask_again:
                expect(ref not in after.questions, "stuck", f"{ref} asks again")
                done = call.receipts or not request.answers[question]
                expect(done, "stuck", f"{ref} was approved, and did not run")


def _summary(request, view):
    if message := request.message:
        return f"{message['content']}" + f" in place of {message['id']}" * request.goes_back
    answers = request.answers or {}
    given = {ref: answers[id] for ref, id in view.questions.items() if id in answers}
    calls = request.edited_reply and [call["args"] for call in request.edited_reply["tool_calls"]]
    return f"{given or ''} {calls or ''}"


def _last_reply(view):
    return next(message for message in reversed(view.messages) if message["type"] == "ai")


def _settled(ledger, view):
    """The receipts from before the user's last message."""
    earlier = view.messages[: view.messages.index(view.asked[-1])] if view.asked else []
    return ledger.receipts_in(str(earlier))


def _words(view):
    return {word for message in view.messages for word in WORD.findall(text_of(message))}
