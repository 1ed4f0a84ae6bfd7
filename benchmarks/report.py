"""Turns results into Markdown tables and the fan-out chart."""

from matplotlib.figure import Figure

from benchmarks.harness import OURS, TRIO
from benchmarks.workloads import tee

UNITS = {"cpu": "µs", "wall": "µs", "own": "µs", "memory": "B", "bytes": "B"}
HEAD = "| Workload | Items | asyncio | trio | Peer | Peer's cost ÷ ours (range) | Goal |"


def short(number):
    return (
        f"{number:,.0f}" if number >= 100 else f"{number:.1f}" if number >= 1 else f"{number:.2f}"
    )


def rows_of(name, result):
    figures, unit = result["figures"], UNITS[result["measure"]]
    costs = [f"{short(figures[side])} {unit}" if side in figures else "" for side in (OURS, TRIO)]
    lead = [name, f"{result['size']:,}", *costs]
    if not result["ratios"]:
        yield "| " + " | ".join([*lead, "", "", ""]) + " |"
    for peer, ratio in result["ratios"].items():
        median, goal = ratio["median"], result["goals"].get(peer)
        cell = f"{median:.2f}x" if median < 3 else f"{short(median)}x"
        cell += f" ({short(ratio['min'])} to {short(ratio['max'])})" + ", **slower**" * (median < 1)
        verdict = "" if goal is None else f"{goal:.3g}x" + ", **missed**" * (median < goal)
        yield "| " + " | ".join([*lead, peer, cell, verdict]) + " |"
        lead = [""] * len(lead)


def growth_rows(growth):
    yield "| What grows | From | At that size | At ten times | Ratio |"
    yield "|---|--:|--:|--:|--:|"
    for name, row in growth.items():
        small, large = (f"{short(row[side])} {row['unit']}" for side in ("small", "large"))
        ratio = row["large"] / row["small"]
        yield f"| {name} | {row['size']:,} | {small} | {large} | {ratio:.2f} |"


def tables(results):
    lines = [f"Machine: {results['machine']}."]
    for title, group in results["groups"].items():
        lines += ["", f"### {title}", "", HEAD, "|---|--:|--:|--:|---|---|---|"]
        lines += [row for name, result in group.items() for row in rows_of(name, result)]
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
