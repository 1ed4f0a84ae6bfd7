"""What really happened to each tool call, against which all that is said of it is judged."""

from copy import deepcopy
from dataclasses import dataclass, field


class Fault(AssertionError):
    """A broken promise. `kind` is refused, repeated, forgotten, untrue, forbidden or stuck."""

    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


@dataclass
class Call:
    id: str
    """Also its argument `ref`, by which a tool knows it."""
    name: str
    turn: str
    """The user's message that led to it."""
    banned: str | None = None
    """Why it must not run."""
    verdict: bool | None = None
    approved_amounts: set = field(default_factory=set)
    may_ask_again: bool = False
    """A kill may have kept its edit and lost the answer, and an edit alone makes a new call."""
    effects: int = 0
    receipts: list = field(default_factory=list)
    finished: str | None = None
    """The receipt that the chat must keep."""
    abandoned: bool = False
    """The user went back to before it, so the chat need not have it."""


@dataclass
class Ledger:
    calls: dict = field(default_factory=dict)
    stored: set = field(default_factory=set)
    """The receipts that reached the store."""
    receipts: int = 0
    faults: list = field(default_factory=list)
    """Kept for later, as the graph would catch an exception from a tool or a provider."""

    def expect(self, holds, kind, detail):
        if not holds:
            self.faults.append((kind, detail))

    def raise_first(self):
        if self.faults:
            raise Fault(*self.faults[0])

    def new_call(self, name, turn, banned=None):
        call = Call(f"call_{len(self.calls)}", name, turn, banned)
        self.calls[call.id] = call
        return call

    def take_effect(self, ref, amount):
        call = self.calls.get(ref) or self.new_call("pay", "", "it had no arguments yet")
        self.expect(not call.banned, "forbidden", f"{call.id} ran, though {call.banned}")
        self.expect(not call.finished, "repeated", f"{call.id} ran again after {call.finished}")
        if call.name == "refund":
            self.expect(amount in call.approved_amounts, "forbidden", f"{ref} refunded {amount}")
        call.effects += 1
        return call

    def finish(self, call):
        self.receipts += 1
        call.finished = f"receipt {self.receipts} for {call.id}."
        call.receipts.append(call.finished)
        return call.finished

    def receipts_in(self, text):
        return {each for call in self.calls.values() for each in call.receipts if each in text}

    def doubt_all_but(self, kept):
        """Calls with other receipts count as unfinished: their results died with the process."""
        for call in self.calls.values():
            if call.finished not in kept:
                call.finished = None

    def abandon(self, turns):
        for call in self.calls.values():
            call.abandoned |= call.turn in turns

    def remember(self):
        return deepcopy(self.calls)

    def fork(self, remembered):
        """A trusted caller goes back to that moment, so what has run since may run again."""
        for call in self.calls.values():
            call.abandoned = True
        self.calls |= deepcopy(remembered)

    def check_kept(self, results, where):
        """`results` has the text of each result, by the id of its call."""
        for call in self.calls.values():
            if call.finished and not call.abandoned:
                told = results.get(call.id)
                detail = f"{where} has {told!r} in place of {call.finished}"
                self.expect(call.finished in (told or ""), "forgotten", detail)

    def check_request(self, results):
        self.check_kept(results, "a request")
        for ref, told in results.items():
            call = self.calls[ref]
            if call.effects:
                admits = "may have taken effect" in told or any(r in told for r in call.receipts)
                self.expect(admits, "untrue", f"{ref} took effect, but its result is {told!r}")
