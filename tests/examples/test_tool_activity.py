import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "tool_activity.py"


async def test_it_reports_each_start_and_end(capsys):
    await runpy.run_path(str(EXAMPLE))["main"]()
    assert sorted(capsys.readouterr().out.splitlines()) == [
        "4 events in the raw log",
        "divide error",
        "divide finished",
        "divide started",
        "divide started",
    ]
