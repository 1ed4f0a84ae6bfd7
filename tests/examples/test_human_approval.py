import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "human_approval.py"


@pytest.mark.parametrize(
    ("answer", "result"), [("yes", "Refunded 40 EUR."), ("no", "The refund was declined.")]
)
def test_one_process_asks_and_another_answers(tmp_path, answer, result):
    def run(*arguments):
        command = [sys.executable, "-W", "error", EXAMPLE, tmp_path / "threads.db", *arguments]
        return subprocess.check_output(command, text=True).splitlines()

    *calls, question = run()
    assert sorted(calls) == ["[look_up completed]", "[refund interrupted]"]
    assert question.startswith("Refund 40 EUR for order 17?")
    assert run(answer) == ["[refund completed]", f"Order 17 arrived broken. {result}"]
