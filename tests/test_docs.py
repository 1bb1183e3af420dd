"""The commands, code and links in the manual work as written."""

import json
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pandas as pd
import pytest
from commands import run_peerfit
from loopback import enter_loopback_namespace
from sklearn.datasets import load_wine
from typer.main import get_command

from peerfit.cli.main import app
from peerfit.strategies.plan import STRATEGIES

ROOT_DIRECTORY = Path(__file__).parent.parent
README_PATH = ROOT_DIRECTORY / "README.md"
DOCS_DIRECTORY = ROOT_DIRECTORY / "docs"
PAGE_PATHS = [README_PATH, *sorted(DOCS_DIRECTORY.glob("*.md"))]


def extract_code(page_path, language):
    """Return the page's fenced code blocks in `language`, dedented and concatenated."""
    pattern = rf"^( *)```{language}\n(.*?)^\1```"
    blocks = re.findall(pattern, page_path.read_text(), re.DOTALL | re.MULTILINE)
    return "".join(re.sub(f"(?m)^{indent}", "", block) for indent, block in blocks)


def run_shell_script(script, directory):
    """Run `script` in `directory` with only loopback networking, and return its stdout."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with enter_loopback_namespace():
        process = subprocess.run(
            ["bash", "-ec", script],
            cwd=directory,
            env=os.environ | {"PATH": search_path},
            capture_output=True,
            text=True,
        )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_readme_commands_run(tmp_path):
    """The Flower commands run in tests/peers/flower, which starts Flower once for many checks."""
    wine = load_wine(as_frame=True).frame.rename(columns={"target": "outcome"})
    wine.drop(columns="outcome")[::4].to_csv(tmp_path / "new.csv", index=False)
    wine.assign(outcome=wine.outcome[::4]).to_csv(tmp_path / "patients.csv", index=False)
    commands = re.findall(r"\$\(BIN\)/(peerfit .*)", (ROOT_DIRECTORY / "Makefile").read_text())
    commands += [
        line
        for line in extract_code(README_PATH, "sh").splitlines()
        if line.startswith("peerfit") and "flower" not in line
    ]
    assert "Together" in run_shell_script("\n".join(commands), tmp_path)
    assert (tmp_path / "out/demo/report.html").exists()
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 1 + len(wine[::4])


def test_quick_start_peers_save_the_same_model(tmp_path):
    run_shell_script(extract_code(DOCS_DIRECTORY / "quickstart.md", "sh"), tmp_path)
    first_model = (tmp_path / "one/model.safetensors").read_bytes()
    assert first_model == (tmp_path / "two/model.safetensors").read_bytes()


def test_worked_example_gives_the_documented_results(tmp_path, monkeypatch):
    page_path = DOCS_DIRECTORY / "decisions.md"
    monkeypatch.chdir(tmp_path)
    exec(extract_code(page_path, "python"), {})
    output = run_shell_script(extract_code(page_path, "sh"), tmp_path)
    assert output.count("Together: site model") == 3
    assert "Flag yes from" in output

    run_directories = [tmp_path / f"{name}-run" for name in ("north", "south", "west", "east")]
    site_model_paths = [directory / "site.safetensors" for directory in run_directories]
    assert len({(path / "model.safetensors").read_bytes() for path in run_directories}) == 1
    assert len({path.read_bytes() for path in site_model_paths}) == 4
    assert {path.stat().st_mode & 0o777 for path in site_model_paths} == {0o600}
    result = json.loads((run_directories[0] / "result.json").read_text())
    assert result["protected"] is True
    assert result["dropped"] == []
    assert result["test"]["rows"] == pytest.approx(3000 / 4, abs=100)
    assert result["test"]["auc"]["site"] > 0.7
    assert "data-protection officer of north" in (run_directories[0] / "report.html").read_text()

    positive_mask = pd.read_csv("next-month.csv").readmitted == "yes"
    flagged_mask = pd.read_csv("flags.csv").prediction == "yes"
    sensitivity = flagged_mask[positive_mask].mean()
    assert positive_mask.mean() < 0.06
    assert sensitivity > max(0.45, 2 * flagged_mask.mean())
    for run_name in ("east-run", "south-run"):
        assert run_peerfit("evaluate", run_name, "next-month.csv", "--json").json["auc"] > 0.72


def test_example_strategy_trains(monkeypatch):
    module = ModuleType("peerfit.strategies.rows.example")
    exec(extract_code(DOCS_DIRECTORY / "architecture.md", "python"), vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(STRATEGIES, "example", {"rows": "example"})
    result = run_peerfit("simulate", "--strategy", "example", "--json").json
    assert result["test"]["together"] < 0.15
    assert result["gap_to_pooled"] < 1e-9


def test_reference_names_every_command_option_and_setting():
    code_spans = re.findall(r"`(.*?)`", (DOCS_DIRECTORY / "reference.md").read_text())
    documented_names = set(re.findall(r"[\w-]+", " ".join(code_spans)))
    commands = get_command(app).commands
    expected_names = set(commands)
    for command in commands.values():
        for parameter in command.params:
            expected_names |= {flag for flag in parameter.opts if flag.startswith("--")}
    for modules_by_split in STRATEGIES.values():
        for split, module_name in modules_by_split.items():
            settings = import_module(
                f"peerfit.strategies.{split}.{module_name}"
            ).STRATEGY.settings_class
            expected_names |= {field.alias or name for name, field in settings.model_fields.items()}
    assert not expected_names - documented_names


def test_source_files_named_in_the_manual_exist():
    text = "".join(path.read_text() for path in PAGE_PATHS)
    file_names = set(re.findall(r"[` ]((?:\w+/)+[a-z_]+\.py)\b", text))
    assert file_names
    assert not {name for name in file_names if not (ROOT_DIRECTORY / name).exists()}


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_relative_links_resolve(page_path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page_path.read_text()):
        target_path = page_path.parent / target if target else page_path
        assert target_path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target_path.read_text())
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors
