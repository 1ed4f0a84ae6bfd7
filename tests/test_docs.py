"""The docs' examples run, their links lead somewhere, and they describe the whole public API."""

import inspect
import pkgutil
import re
import subprocess
import sys
import tomllib
from contextlib import ExitStack, contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path

import griffe
import pytest
from docs_models import models_of

import anabranch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDE = [page for page in PAGES if page.parent.name == "guide"]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples_of(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", text_of(page))


def save_files(page, folder):
    """Saves each block that has a file's name as its title. The guide's pages share theirs."""
    for source in GUIDE if page in GUIDE else [page]:
        for name, code in re.findall(r'(?ms)^```python title="(.+?)"\n(.*?)^```', text_of(source)):
            (folder / name).write_text(code, encoding="utf-8")


@contextmanager
def servers_of(page, folder, env):
    """Runs the guide's `serve` commands on free ports. Maps each address on the page to its own."""
    commands = re.findall(r"(?m)^anabranch (serve .*)", text_of(page)) if page in GUIDE else []
    with ExitStack() as stack:
        servers = {}
        for command in commands:
            arguments, _, port = command.partition(" --port ")
            argv = [sys.executable, "-m", "anabranch", *arguments.split(), "--port", "0"]
            server = subprocess.Popen(argv, cwd=folder, env=env, stderr=subprocess.PIPE, text=True)
            stack.enter_context(server)
            stack.callback(server.terminate)
            servers[f"http://127.0.0.1:{port or 8000}"] = server
        yield {shown: server.stderr.readline().split()[-1] for shown, server in servers.items()}


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=name_of)
def test_examples_run(page, tmp_path):
    save_files(page, tmp_path)
    script, code = tmp_path / "page.py", "\n".join(examples_of(page))
    command = [sys.executable, "-W", "error", script]
    with models_of(page) as env, servers_of(page, tmp_path, env) as addresses:
        for shown, real in addresses.items():
            code = code.replace(shown, real)
        script.write_text(code, encoding="utf-8")
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in slugs, link


def public_modules():
    found = pkgutil.walk_packages(anabranch.__path__, "anabranch.")
    return ["anabranch", *(module.name for module in found if "._" not in module.name)]


# These say that they have another class's methods, which are described there.
TWINS = {
    anabranch.MessageWriter: anabranch.Reply,
    anabranch.SyncChatModelStream: anabranch.ChatModelStream,
    anabranch.SyncRun: anabranch.Run,
}
# What these private bases call on their subclasses is not for users.
PRIVATE_CONTRACTS = {"ChatSteps", "SpanTransformer"}


def methods_of(cls):
    """The names of a class's public methods and properties, inherited ones included."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("anabranch")]
    hooks = {name for base in ours if base.__name__ in PRIVATE_CONTRACTS for name in vars(base)}
    return {
        name
        for base in ours
        for name, value in vars(base).items()
        if inspect.isroutine(value) or isinstance(value, property | cached_property)
        if not name.startswith("_") and name not in hooks
    }


def described_names(site):
    """Builds the site, and gives the dotted names that have both an entry and a docstring."""
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", site]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    pages = "".join(map(text_of, (site / "api").rglob("*.html")))
    package = griffe.load("anabranch", search_paths=[ROOT / "src"])
    entries = re.findall(r'<h\d id="anabranch\.([\w.]+)"', pages)
    return {f"anabranch.{entry}" for entry in entries if package[entry].docstring}


@pytest.mark.timeout(180)
def test_the_reference_describes_every_public_name(tmp_path):
    described = described_names(tmp_path)
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(import_module, public_modules())
        for name in getattr(module, "__all__", ())
    }
    assert "anabranch.server.redis.RedisLog" in public
    missing = public.keys() - described
    classes = {path: value for path, value in public.items() if isinstance(value, type)}
    for path, cls in classes.items():
        # A method is described once: on its class, on a base, or on a subclass that users hold.
        kin = [
            other_path
            for other_path, other in classes.items()
            if other in cls.__mro__ or cls in other.__mro__ or other is TWINS.get(cls)
        ]
        for name in methods_of(cls):
            if not any(f"{relative}.{name}" in described for relative in kin):
                missing.add(f"{path}.{name}")
    assert sorted(missing) == []


def test_the_extra_all_has_every_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    (everything,) = extras.pop("all")
    assert set(re.findall(r"[\w-]+", everything)) == {"anabranch", *extras}
