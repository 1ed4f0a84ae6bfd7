"""What this worker's runs have done. No label holds a client's or a model's text."""

from collections.abc import Collection, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from anabranch import ProtocolEvent, Span, Tracker

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    """Each app has a registry of its own, so that two apps can share a process."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "anabranch", "registry": self.registry}
        timed = {**ours, "buckets": _SECONDS}
        self.active = Gauge("runs_active", "Runs that are running or queued.", ["graph"], **ours)
        self.runs = Counter("runs", "Runs that have ended.", ["graph", "status"], **ours)
        self.tokens = Counter("tokens", "Tokens that models reported.", ["graph", "type"], **ours)
        self.run_seconds = Histogram("run_seconds", "How long graphs ran.", ["graph"], **timed)
        self.first_token_seconds = Histogram(
            "first_token_seconds", "From a run's start to its first piece.", ["graph"], **timed
        )
        self.tool_seconds = Histogram(
            "tool_seconds", "How long tool calls took.", ["graph", "tool", "status"], **timed
        )


class RunMeter:
    """Measures one run from its events."""

    def __init__(self, metrics: Metrics, graph: str, tool_names: Collection[str]) -> None:
        self._metrics = metrics
        self._graph = graph
        self._tool_names = tool_names
        self._tracker = Tracker()
        self._has_spoken = False

    def feed(self, event: ProtocolEvent) -> None:
        for phase, span, payload in self._tracker.feed(event):
            if phase == "end":
                self._count(span, payload or {})
            elif not self._has_spoken and span.kind == "message" and "delta" in payload:
                self._has_spoken = True
                waited = event["params"]["timestamp"] - self._tracker.root.started_at
                self._metrics.first_token_seconds.labels(self._graph).observe(waited / 1000)

    def close(self) -> None:
        """A run that is stopped gives no more events, though some of its calls were open."""
        if self._tracker.root.started_at:
            for _, span, _ in self._tracker.close("cancelled"):
                self._count(span, {})

    def _count(self, span: Span, ending: Mapping[str, Any]) -> None:
        metrics, seconds = self._metrics, ((span.ended_at or 0) - span.started_at) / 1000
        if span.kind == "message" and (usage := ending.get("usage")):
            for side in ("input", "output"):
                metrics.tokens.labels(self._graph, side).inc(max(usage[f"{side}_tokens"], 0))
        elif span.kind == "tool":
            name = span.name if span.name in self._tool_names else "other"
            metrics.tool_seconds.labels(self._graph, name, span.status).observe(seconds)
        elif span.parent is None:
            metrics.run_seconds.labels(self._graph).observe(seconds)
