import io
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from anabranch.cli import main

HERE = Path(__file__).parent
GRAPHS = HERE / "sample_graphs.py"
LANGGRAPH = HERE / "sample_langgraph.py"
both_backends = pytest.mark.parametrize("backend", ["asyncio", "trio"])
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def call(*words, stdin=b"", terminal=False):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
            patch.setattr("anabranch.cli.run.can_ask", lambda: terminal)
            code = main([str(word) for word in words])
        return code, *capfd.readouterr()

    return call


def start(*words, hiding=()):
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({hiding!r})); "
        "runpy.run_module('anabranch', run_name='__main__')"
    )
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", program, *map(str, words)], text=True, **pipes)


def finish(*words, **options):
    with start(*words, **options) as process:
        out, err = process.communicate()
    return process.returncode, out, err


def last(method, out):
    events = [json.loads(line) for line in out.splitlines()]
    return [event for event in events if event["method"] == method][-1]["params"]["data"]


def said(out):
    return last("values", out)["said"]


@both_backends
@pytest.mark.parametrize("given", ['{"name": "Zoë"}', "@in.json", "-"])
def test_json_holds_the_log_and_nothing_else(cli, given, backend):
    data = '{"name": "Zoë"}'.encode("utf-8-sig")
    Path("in.json").write_bytes(data)
    words = "run", f"{GRAPHS}:hello", "--json", "--backend", backend, "--input", given
    code, out, err = cli(*words, stdin=data)
    assert (code, said(out)) == (0, ["Hello Zoë"])
    assert "noise from print" in err and "noise from a child" in err


def test_a_module_a_builder_and_a_config(cli, monkeypatch):
    monkeypatch.chdir(HERE)
    config = '{"configurable": {"greeting": "Hi"}}'
    code, out, _ = cli("run", "sample_graphs:builder", "--config", config)
    assert code == 0 and "Hi nobody" in out


@pytest.mark.parametrize("path", ["json.py", "cli_package/inner.py"])
def test_a_file_with_a_taken_name_or_in_a_package(cli, path):
    Path("cli_package").mkdir()
    Path("cli_package/__init__.py").write_text("from sample_graphs import hello")
    Path("cli_package/inner.py").write_text("from . import hello")
    Path("json.py").write_text("from sample_graphs import hello")
    sys.path.append(str(HERE))
    assert cli("run", f"{path}:hello", "--json")[0] == 0
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run", "Give a target"),
        ("run nowhere.py:graph", "no file nowhere.py"),
        ("run no.such.module:graph", "no module no.such.module"),
        ("run a/b:graph", "is neither"),
        ("run GRAPHS", "Name the graph"),
        ("draw GRAPHS:helo", "no 'helo'. Graphs there: builder, hello"),
        ("run GRAPHS:greet", "is a function, not a graph"),
        ("run GRAPHS:unwired", "does not compile"),
        ("run GRAPHS:hello --input {name}", "not JSON"),
        ("run GRAPHS:hello --input in.json", "write @in.json"),
        ("run GRAPHS:hello --input @in.json", "cannot be read"),
        ("run GRAPHS:hello --input NaN", "no NaN"),
        pytest.param("run GRAPHS:hello --input " + "[" * 200_000, "too deeply", id="deep"),
        ("run GRAPHS:hello --input []", "not a JSON object"),
        ("run GRAPHS:hello --input '{\"nam\": 1}'", "unknown key 'nam'"),
        ("run GRAPHS:hello --config '{\"user\": 1}'", "no key 'user'"),
        ("run GRAPHS:hello --thread t", "add --db"),
        ("run GRAPHS:hello --db t.db --resume", "needs the --thread"),
        ("run GRAPHS:hello --db t.db --thread t --resume", "no file t.db"),
        ("run GRAPHS:hello --db no/folder/t.db", "t.db"),
        ("replay nowhere.jsonl", "cannot be read"),
    ],
)
def test_bad_usage_gets_one_line(cli, line, cause):
    words = [word.replace("GRAPHS", str(GRAPHS)) for word in shlex.split(line)]
    code, _, err = cli(*words)
    [complaint] = err.replace("noise on import\n", "").splitlines()
    assert code == 2 and cause in complaint


def test_a_target_that_fails_to_import_shows_where(cli):
    Path("cli_broken.py").write_text("1 / 0")
    code, _, err = cli("run", "cli_broken.py:graph")
    assert code == 2 and "line 1" in err and "ZeroDivisionError" in err


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("failing", "ValueError: bad sk-123 \\x1b[2J"),
        ("redacted", "ValueError: bad [REDACTED]"),
        ("caused", "KeyError: '[REDACTED]'"),
        ("piping", "BrokenPipeError: the node's own"),
        ("leaving", "SystemExit: 0"),
    ],
)
def test_a_nodes_exception_shows_its_traceback(cli, name, text, form):
    code, out, err = cli("run", f"{GRAPHS}:{name}", *form)
    assert code == 1 and text in err and "sample_graphs.py" in err
    assert "\x1b" not in out + err
    assert ("sk-123" in out + err) == (name == "failing")


@pytest.mark.parametrize("words", [["run", f"{GRAPHS}:failing", "--input", "-"], ["replay", "-"]])
def test_a_closed_standard_input_gets_one_line(words, monkeypatch, capfd):
    monkeypatch.setattr(sys, "stdin", None)
    assert main(words) == 2
    assert capfd.readouterr().err == "anabranch: - reads standard input, and that is closed.\n"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_full_disk_gets_no_traceback(form, tmp_path):
    (target := tmp_path / "quiet.py").write_text(
        "from anabranch import START, MessagesState, StateGraph\n"
        "graph = StateGraph(MessagesState).add_node('n', lambda _: None).add_edge(START, 'n')"
    )
    command = [sys.executable, "-m", "anabranch", "run", f"{target}:graph", *form]
    with open("/dev/full", "wb") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode != 0 and "No space left" in done.stderr
    assert "Traceback" not in done.stderr


def test_state_that_cannot_be_stored(cli):
    code, _, err = cli("run", f"{GRAPHS}:locking")
    assert code == 1 and "--no-saver" in err and "Traceback" not in err
    assert cli("run", f"{GRAPHS}:locking", "--no-saver")[0] == 0


@pytest.mark.parametrize(
    ("typed", "answer"),
    [("false", False), ("null", None), ("next week", "next week"), ('\nno\n{bad\n"no"', "no")],
)
def test_asks_and_resumes(cli, typed, answer):
    words = "run", f"{GRAPHS}:approval", "--json"
    code, out, err = cli(*words, stdin=f"{typed}\n".encode(), terminal=True)
    assert (code, said(out)) == (0, [answer, True])
    assert "Refund?\\x1b[2J" in err


def test_asks_each_of_several_questions(cli):
    code, out, err = cli("run", f"{GRAPHS}:both", "--json", stdin=b"1\n2\n", terminal=True)
    first, second = ("left", "right") if "(1 of 2) Left?" in err else ("right", "left")
    assert (code, dict(said(out))) == (0, {first: 1, second: 2})


@pytest.mark.parametrize(("typed", "terminal", "code"), [(b"\n", 1, 0), (b"", 1, 3), (b"\n", 0, 3)])
def test_a_breakpoint_waits_for_enter_at_a_terminal(cli, typed, terminal, code):
    result, out, err = cli("run", f"{GRAPHS}:stepped", stdin=typed, terminal=terminal)
    assert (result, "Hello nobody" in out, "--db FILE" in err) == (code, code == 0, code == 3)


def test_the_printed_command_carries_on_in_another_process(cli):
    code, _, err = cli("run", f"{GRAPHS}:approval", "--db", "my threads.db", "--json")
    assert code == 3
    command = shlex.split(err.partition("To carry on: anabranch")[2].replace("ANSWER", "true"))
    code, out, _ = finish(*command)
    assert (code, said(out)) == (0, [True, True])
    assert "nothing to resume" in cli(*command)[2]


def test_stored_questions_are_answered_by_id(cli):
    words = "run", f"{GRAPHS}:both", "--json", "--db", "t.db", "--thread", "t"
    err = cli(*words)[2]
    ids = [line.split()[5].rstrip(":") for line in err.splitlines() if line.startswith("Waiting")]
    assert cli(*words, "--resume", "yes")[0] == 2
    assert cli(*words, "--resume", json.dumps({ids[0]: 1}))[0] == 3
    assert cli(*words)[0] == 3  # and the first answer is kept
    code, out, _ = cli(*words, "--resume", "2")
    assert (code, sorted(dict(said(out)).values())) == (0, [1, 2])


@pytest.mark.parametrize("name", ["builder", "compiled", "bridged"])
def test_langgraph_asks_and_resumes(cli, name):
    code, out, _ = cli("run", f"{LANGGRAPH}:{name}", "--json", stdin=b"false\n", terminal=True)
    assert (code, said(out)) == (0, [False])


@both_backends
def test_langgraph_carries_on_from_a_file_of_its_own(cli, backend):
    pytest.importorskip("langgraph.checkpoint.sqlite")
    words = "run", f"{LANGGRAPH}:compiled", "--json", "--backend", backend, "--thread", "t"
    assert cli(*words, "--db", "theirs.db")[0] == 3
    code, out, _ = cli(*words, "--db", "theirs.db", "--resume", "null")
    assert (code, said(out)) == (0, [None])
    assert cli("run", f"{GRAPHS}:hello", "--db", "theirs.db")[0] == 2
    assert cli("run", f"{GRAPHS}:hello", "--db", "ours.db")[0] == 0
    assert cli(*words, "--db", "ours.db")[0] == 2


@pytest.mark.parametrize(
    ("target", "node"), [(f"{GRAPHS}:both", "left"), (f"{LANGGRAPH}:builder", "confirm")]
)
def test_draw(cli, target, node):
    code, out, _ = cli("draw", target)
    assert code == 0 and node in out and "-->" in out and "noise" not in out


@pytest.mark.parametrize(
    ("name", "typed", "code", "text"),
    [
        ("hello", b"", 0, "Hello nobody"),
        ("failing", b"", 1, "bad sk-123"),
        ("approval", b"", 3, "Refund?"),
        ("stepped", b"\n", 0, "Hello nobody"),
    ],
)
def test_replay_ends_as_the_run_did(cli, name, typed, code, text):
    recording = cli("run", f"{GRAPHS}:{name}", "--json", stdin=typed, terminal=True)[1]
    result, out, err = cli("replay", "-", stdin=recording.encode())
    assert (result, err) == (code, "") and text in out


def test_replay_of_a_recording_cut_short(cli):
    Path("cut.jsonl").write_text(cli("run", f"{GRAPHS}:hello", "--json")[1][:-20])
    code, out, err = cli("replay", "cut.jsonl")
    assert code == 1 and "Hello nobody" in out
    assert "cut short" in err and len(err.splitlines()) == 1


@pytest.mark.parametrize("data", [b"", b"Dear reader\nof this\n", b'{"name": 1}\n'])
def test_replay_of_something_else(cli, data):
    code, _, err = cli("replay", "-", stdin=data)
    assert code == 2 and len(err.splitlines()) == 1


@posix
@both_backends
def test_ctrl_c_cancels_and_the_log_says_so(cli, backend):
    with start("run", f"{GRAPHS}:waiting", "--json", "--backend", backend) as process:
        lines = [process.stdout.readline()]
        while '"custom"' not in lines[-1]:
            lines.append(next(process.stdout))
        process.send_signal(signal.SIGINT)
        out, err = "".join(lines) + process.stdout.read(), process.stderr.read()
    assert (process.returncode, err) == (130, "noise on import\n")
    assert last("lifecycle", out)["event"] == "cancelled"
    assert cli("replay", "-", stdin=out.encode())[0] == 130


@posix
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_ends_quietly(form):
    with start("run", f"{GRAPHS}:endless", *form) as process:
        process.stdout.readline()
        process.stdout.close()
        err = process.stderr.read()
    assert (process.returncode, err.replace("noise on import\n", "")) == (141, "")


@pytest.mark.parametrize(
    ("words", "code", "extra"),
    [([], 2, "cli"), (["--json", "--backend", "trio"], 2, "trio"), (["--json"], 0, None)],
)
def test_without_the_extras(words, code, extra):
    result, _, err = finish("run", f"{GRAPHS}:hello", *words, hiding=("rich", "trio"))
    assert result == code
    if extra:
        assert f"anabranch[{extra}]" in err and len(err.splitlines()) == 1
