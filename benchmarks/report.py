"""Turns results into Markdown tables and the fan-out chart."""

from matplotlib.figure import Figure

from benchmarks.harness import OURS, TRIO
from benchmarks.workloads import tee

UNITS = {"cpu": "µs", "wall": "µs", "own": "µs", "memory": "B", "bytes": "B"}
HEAD = "| Workload | Items | asyncio | trio | Peer | Peer's cost ÷ ours (range) | Goal |"

AGENTS_SDK, V3 = "OpenAI Agents SDK", "LangGraph v3"
HEADLINES = {
    ("Chat Completions: 300 tokens, burst", AGENTS_SDK): "A whole turn, on Chat Completions",
    ("Responses: 300 tokens, burst", AGENTS_SDK): "A whole turn, on Responses",
    ("Anthropic: 300 tokens, burst", AGENTS_SDK): "A whole turn, on Anthropic",
    ("Chat Completions: 300 tokens 10 ms apart, 30 turns at once", AGENTS_SDK): (
        "A whole turn with tokens 10 ms apart, on Chat Completions"
    ),
    ("Served turns after 50 messages, burst", "LangGraph create_agent, sse-starlette"): (
        "A whole turn, served and stored"
    ),
    ("CPU of a turn after 200, in SQLite", "LangGraph ainvoke"): "Storing the 201st turn of a chat",
    ("Tokens over 1,000 streams, paced", "LangGraph astream, sse-starlette"): (
        "Tokens over 1,000 HTTP streams"
    ),
    ("Tokens to `message.text`", V3): "The stream layer alone: tokens",
    ("`tee(8)`, burst", V3): "The stream layer alone: events to eight readers",
    ("Supersteps, reading `values`", V3): "Steps of a graph, with each state read",
    ("Bridge: tokens", V3): "Tokens of a LangGraph graph, read through anabranch",
}
"""The rows that open the page, by workload and peer."""


def short(number):
    return (
        f"{number:,.0f}" if number >= 100 else f"{number:.1f}" if number >= 1 else f"{number:.2f}"
    )


def ratio_cell(ratio):
    median = ratio["median"]
    cell = f"{median:.2f}x" if median < 3 else f"{short(median)}x"
    return f"{cell} ({short(ratio['min'])} to {short(ratio['max'])})" + ", **slower**" * (
        median < 1
    )


def goal_cell(result, peer):
    if (goal := result["goals"].get(peer)) is None:
        return ""
    return f"{goal:.3g}x" + ", **missed**" * (result["ratios"][peer]["median"] < goal)


def rows_of(name, result, shown_above=()):
    figures, unit = result["figures"], UNITS[result["measure"]]
    costs = [f"{short(figures[side])} {unit}" if side in figures else "" for side in (OURS, TRIO)]
    lead = [name, f"{result['size']:,}", *costs]
    if not result["ratios"]:
        yield "| " + " | ".join([*lead, "", "", ""]) + " |"
    for peer, ratio in result["ratios"].items():
        above = (name, peer) in shown_above
        cells = ("see the top", "") if above else (ratio_cell(ratio), goal_cell(result, peer))
        yield "| " + " | ".join([*lead, peer, *cells]) + " |"
        lead = [""] * len(lead)


def growth_rows(growth):
    yield "| What grows | From | At that size | At ten times | Ratio |"
    yield "|---|--:|--:|--:|--:|"
    for name, row in growth.items():
        small, large = (f"{short(row[side])} {row['unit']}" for side in ("small", "large"))
        ratio = row["large"] / row["small"]
        yield f"| {name} | {row['size']:,} | {small} | {large} | {ratio:.2f} |"


def headlines(results):
    found = {name: row for group in results["groups"].values() for name, row in group.items()}
    lines = ["| Workload | Against | Times faster (range) | Goal |", "|---|---|---|---|"]
    for (name, peer), label in HEADLINES.items():
        cells = ratio_cell(found[name]["ratios"][peer]), goal_cell(found[name], peer)
        lines.append("| " + " | ".join([label, peer, *cells]) + " |")
    return "\n".join(lines)


def tables(results):
    lines = [f"Machine: {results['machine']}."]
    for title, group in results["groups"].items():
        lines += ["", f"### {title}", "", HEAD, "|---|--:|--:|--:|---|---|---|"]
        lines += [row for name, result in group.items() for row in rows_of(name, result, HEADLINES)]
    if "growth" in results:
        lines += ["", "### Growth", "", *growth_rows(results["growth"])]
    return "\n".join(lines)


def draw_fan_out(results, path):
    group = results["groups"][tee.TITLE]
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for paced, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        points = [group[tee.name_of(n, paced)]["figures"] for n in tee.BRANCHES]
        for name in points[0]:
            style = {OURS: "o-C0", TRIO: "o--C0"}.get(name, ".-")
            color = {"color": f"C{list(points[0]).index(name) - 1}"} if style == ".-" else {}
            axes.plot(tee.BRANCHES, [point[name] for point in points], style, label=name, **color)
        title = "Paced: one event per turn of the loop" if paced else "Burst"
        axes.set(xscale="log", yscale="log", xlabel="tee() branches", title=title)
        axes.set_xticks(tee.BRANCHES, map(str, tee.BRANCHES))
        axes.minorticks_off()
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("CPU µs per event (lower is better)")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)
