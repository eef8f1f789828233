import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from nearfab import cli, terminal
from nearfab.core import progress
from nearfab.core.settings import Config, manual, require_known
from nearfab.runner.overrides import merge, nested, parse_assignment
from nearfab.stages.pipeline import STAGE_NAMES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def nearfab(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def nearfab(*arguments):
        monkeypatch.setattr(sys, "argv", ["nearfab", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return nearfab


def test_help_names_every_stage_and_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "nearfab", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"  {name} " in done.stdout for name in STAGE_NAMES)
    assert not re.search(r"\| +(numpy|pydantic|tensorflow)$", done.stderr, re.M)


@pytest.mark.parametrize(
    "line",
    [
        "run --data missing.npz",
        "run --data empty",
        "run --data one-class.npz",
        "run --data ~nobody.csv",
        "run --data=",
        "run --board nowhere",
        "run --set epochs",
        "run --set train=3",
        "run --set train.epochs.deep=3",
        "run --set data=x",
        "run --seed -1",
        "run --out one-class.npz",
        "run --out one-class.npz/below",
        "predict a.png",
        "report",
        "flash",
    ],
)
def test_bad_input_gets_one_line_and_status_2(nearfab, line):
    Path("empty").mkdir()
    np.savez("one-class.npz", x_train=np.zeros((30, 8, 8), np.uint8), y_train=np.zeros(30, int))
    status, _, error = nearfab(*line.split())
    assert (status, error.count("\n")) == (2, 1)
    assert not Path("build").exists()


@pytest.mark.parametrize(
    ("command", "word"), [("boards", "icebreaker"), ("settings", "train.epochs")]
)
def test_lists(nearfab, command, word):
    status, shown, _ = nearfab(command)
    assert not status
    assert word in shown


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a=3", 3),
        ("a = 0.5", 0.5),
        ("a=true", True),
        ("a=[3, 4]", [3, 4]),
        ("a=0..1", "0..1"),
        ("a=x=y", "x=y"),
        ("a=2020-01-01", "2020-01-01"),
        ("a=", None),
        ("data.source=2020", "2020"),
    ],
)
def test_assignments(text, value):
    assert parse_assignment(text)[1] == value


def test_progress_in_a_pipe_is_plain_lines_with_the_time_left(monkeypatch):
    monkeypatch.setattr(terminal, "PLAIN_SECONDS", 5)
    now, stream = [0.0], io.StringIO()
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with terminal.watching(stream), progress.task("[red]Routing", 10) as advance:
        for now[0] in (60, 70):
            advance(1, "\x1b[2J")
    assert stream.getvalue().splitlines() == [
        "  [red]Routing: 10% in 0:01:00  \\x1b[2J",
        "  [red]Routing: 20% in 0:01:10  about 0:01:20 left  \\x1b[2J",
    ]


@given(st.text(st.sampled_from("a é'\"$()`\\#;*%,="), min_size=1).filter(lambda s: s[0] != " "))
def test_make_passes_any_path_on_as_it_is(path):
    command = ["make", "-n", "-o", "setup", "train", f"DATA={path}", f"OUT={path}"]
    environment = {"PATH": os.environ["PATH"], "PORT": "8080"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert shlex.split(done.stdout)[1:] == ["train", f"--data={path}", f"--out={path}"]


def test_the_settings_page_is_current_and_complete():
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == manual.markdown(), "make docs"
    assert [entry.name for entry in manual.entries() if not entry.meaning] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_commands_parse_and_its_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    group = typer.main.get_command(cli.app)
    for line in re.findall(r"^(?: {4}|\$ )?(?:\.venv/bin/)?nearfab (.*)", _shell_code(text), re.M):
        name, *arguments = shlex.split(re.split(r" [|&>]", line)[0], comments=True)
        options = group.commands[name].make_context(name, arguments).params
        tree = nested(dict(map(parse_assignment, options.get("assignments") or ())))
        require_known(tree, line)
        Config.parse(merge({}, tree), line)
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def _shell_code(text):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.S | re.M)
    shell = [code for language, code in blocks if language in ("", "sh", "bash", "console")]
    indented = re.findall(r"^ {4}.*", re.sub(r"```.*?```", "", text, flags=re.S), re.M)
    return "\n".join(shell + indented).replace("\\\n", " ")
