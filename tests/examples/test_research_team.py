import json
import subprocess
import sys
from pathlib import Path

import pytest
from model_server import chat_reply, model_server

EXAMPLE = Path(__file__).parents[2] / "examples" / "research_team.py"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a.txt").write_text("Rivers flow.\n\nOtters eat \x1b[31mfish.", encoding="utf-8")
    (tmp_path / "b.md").write_bytes("Herons nest.\r\n\r\nBeavers build.".encode("utf-8-sig"))
    (tmp_path / "c.txt").write_bytes(b"\xff\xfe\x00")
    return tmp_path


def research(cwd, *arguments):
    command = [sys.executable, EXAMPLE, *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_offline_model_quotes_what_the_agents_found(folder, backend):
    done = research(folder, "What do otters eat?", folder, "--backend", backend)
    assert (done.returncode, done.stderr) == (0, "")
    assert "offline stand-in" in done.stdout
    assert "supervisor | [a.txt] Otters eat  [31mfish." in done.stdout
    assert "skipped c.txt" in done.stdout
    assert "'Otters '" in (folder / "research.log").read_text(encoding="utf-8")


def test_it_searches_the_docs_by_default(tmp_path):
    assert "[recipes/run-ahead.md]" in research(tmp_path).stdout


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_served_model_answers(folder, backend):
    with model_server(chat_reply("Fish, ", "mostly.")) as url:
        options = ["--backend", backend, "--base-url", url, "--model", "m"]
        done = research(folder, "What do otters eat?", folder, *options)
    assert "supervisor | Fish, mostly." in done.stdout
    assert "Usage: 14 tokens." in done.stdout


def test_an_empty_folder_is_one_clear_line(tmp_path):
    done = research(tmp_path, "Anything?", tmp_path)
    assert done.returncode == 1
    assert (
        done.stderr == f"FileNotFoundError: There are no .md, .rst or .txt files in {tmp_path}.\n"
    )


def test_the_command_names_the_stand_in_and_reads_a_table_row_as_prose(tmp_path):
    (tmp_path / "a.md").write_text("| Who | Food |\n|---|---|\n| Otters | [Fish](f.md) |\n")
    state = json.dumps({"question": "Otters?", "folder": str(tmp_path)})
    command = [sys.executable, "-m", "anabranch", "run", f"{EXAMPLE}:team", "--input", state]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "model: offline stand-in" in done.stdout
    assert "[conclude] > [a.md] Otters: Fish\n" in done.stdout
