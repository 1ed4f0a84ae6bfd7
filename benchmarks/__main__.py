"""Run the workloads, print the tables, and write the results and the chart."""

import argparse
import importlib
import json
import os
import platform
import re
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from benchmarks import report
from benchmarks.growth import measure_growth
from benchmarks.harness import compare

MODULES = [
    "tee",
    "events",
    "steps",
    "sync",
    "load",
    "turns",
    "relay",
    "redact",
    "checkpoints",
    "postgres",
    "bridge",
    "cli",
    "server",
    "served_turns",
    "workers",
    "page",
    "remote",
]
ROOT = Path(__file__).parent.parent
RESULTS, PAGE = ROOT / "benchmarks" / "results.json", ROOT / "docs" / "performance.md"


def machine():
    packages = ", ".join(f"{name} {version(name)}" for name in ("anyio", "trio", "langgraph"))
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    return f"{system}, CPython {platform.python_version()}, {packages}"


def publish(fresh):
    """Merge into the stored results, so that a run of some groups replaces only those."""
    results = json.loads(RESULTS.read_text(encoding="utf-8")) if RESULTS.exists() else fresh
    for title, group in fresh["groups"].items():
        results["groups"].setdefault(title, {}).update(group)
    results |= {key: value for key, value in fresh.items() if key != "groups"}
    rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 3))
    RESULTS.write_text(json.dumps(rounded, indent=1) + "\n", encoding="utf-8")
    report.draw_fan_out(results, PAGE.with_name("fan-out.png"))
    page = PAGE.read_text(encoding="utf-8")
    for part, text in ("headlines", report.headlines(results)), ("results", report.tables(results)):
        before, _, rest = page.partition(opening := f"<!-- {part} -->\n")
        page = f"{before}{opening}\n{text}\n\n{rest[rest.index(f'<!-- end of {part} -->') :]}"
    PAGE.write_text(page, "utf-8")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "groups", nargs="*", help=f"from {', '.join(MODULES)}, growth; default: all"
    )
    parser.add_argument("--match", default="", help="only workloads whose name matches this regex")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiply the number of items")
    parser.add_argument("--print-only", action="store_true", help="write no files")
    args = parser.parse_args()
    groups = args.groups or [*MODULES, "growth"]
    if unknown := set(groups) - {*MODULES, "growth"}:
        parser.error(f"there is no group {unknown.pop()!r}")
    results = {"machine": machine(), "groups": {}}
    print(report.HEAD)
    for name in groups:
        if name == "growth":
            results["growth"] = measure_growth(args.rounds)
            print(*report.growth_rows(results["growth"]), sep="\n")
            continue
        module = importlib.import_module(f"benchmarks.workloads.{name}")
        for workload in module.WORKLOADS:
            if re.search(args.match, workload.name):
                scaled = replace(workload, size=max(1, round(workload.size * args.scale)))
                result = compare(scaled, args.rounds)
                results["groups"].setdefault(module.TITLE, {})[workload.name] = result
                print(*report.rows_of(workload.name, result), sep="\n", flush=True)
    if not args.print_only:
        publish(results)


if __name__ == "__main__":
    main()
