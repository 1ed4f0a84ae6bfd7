"""OpenTelemetry spans for a run, by the GenAI conventions. Needs `anabranch[otel]`."""

from functools import partial

from opentelemetry.trace import TracerProvider, get_tracer

from anabranch import TransformerFactory
from anabranch.integrations.otel._transformer import Tracing

__all__ = ["trace"]


def trace(
    tracer_provider: TracerProvider | None = None, *, content: bool = False
) -> TransformerFactory:
    """A transformer that gives a span for each graph, node, model reply and tool call.

    Give it to `stream_events` or `create_app` in `transformers=`, or to `compile` in
    `stream_transformers=`. The run's span is a child of the span that is current when the run is
    entered. A span that you open inside a node or a tool is a child of that node's or that call's.

    Args:
        tracer_provider: Where the spans go. By default, to the global provider.
        content: Also record replies, tools' arguments and results, and the text of errors.
            They are recorded as filters such as `redact` have left them.
    """
    tracer = get_tracer("anabranch", tracer_provider=tracer_provider)
    return partial(Tracing, tracer=tracer, provider=tracer_provider, content=content)
