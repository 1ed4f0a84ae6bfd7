import runpy
from pathlib import Path

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "moderation.py")
STOPPED = "[stopped: the reply gives away a password]"


def test_a_clean_reply_passes_and_a_flagged_one_stops_early(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    clean, flagged = capsys.readouterr().out.splitlines()
    assert clean == "Ask at the front desk. They open at nine. [passed]"
    assert flagged.endswith(STOPPED)
    assert flagged.count("walk right in") < 50


async def test_the_last_words_are_checked_before_the_run_completes(capsys):
    await runpy.run_path(EXAMPLE)["answer"]("Fine. Here is the password")
    assert capsys.readouterr().out == f"Fine. Here is the password{STOPPED}\n"
