"""What all the runs of one app share."""

from collections.abc import Mapping, Sequence
from typing import Any

from anabranch import Graph
from anabranch.checkpoint import InMemorySaver, Saver
from anabranch.server._errors import NotFound
from anabranch.server._limits import ServerLimits
from anabranch.server._log.interface import EventLog
from anabranch.server._runner.admission import Admission
from anabranch.server._runner.context import FixContext
from anabranch.server._runner.leases import Leases
from anabranch.server._runner.metrics import Metrics
from anabranch.server._runner.run_records import RunRecords
from anabranch.server._runner.spec import RunSpec
from anabranch.server._runner.threads import ThreadRecords
from anabranch.server._runner.tickets import Tickets


class Setup:
    def __init__(
        self,
        graphs: Mapping[str, Graph[Any]],
        transformers: Sequence[Any],
        saver: Saver,
        log: EventLog,
        limits: ServerLimits,
        *,
        repeat_all: bool,
        show_errors: bool,
        context: FixContext | None,
    ) -> None:
        self.graphs = graphs
        self.transformers = transformers
        self.log = log
        self.limits = limits
        self.repeat_all = repeat_all
        self.show_errors = show_errors
        self.context = context
        self.admission = Admission(log, limits)
        self.metrics = Metrics()
        self.saver = saver
        self.threads = ThreadRecords(saver)
        self.runs = RunRecords(saver)
        self.tickets = Tickets(saver)
        self.leases = Leases(saver, limits.max_absence)
        self.lasting = not isinstance(saver, InMemorySaver)

    def graph(self, name: str) -> Graph[Any]:
        if name not in self.graphs:
            names = ", ".join(self.graphs)
            raise NotFound(f"There is no graph {name!r:.80}. Graphs here: {names}.")
        return self.graphs[name]

    def is_durable(self, spec: RunSpec) -> bool:
        stored = self.lasting and self.graph(spec.graph).storage == "lasting"
        return stored and spec.logged and spec.outlives_client and spec.thread_id is not None
