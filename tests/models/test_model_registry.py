"""Tests of the explicit imports through which `Model.load` registers the stored classes."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT_DIRECTORY = Path(__file__).parents[2]
PRINT_TAGS_SCRIPT = """
import sys
from peerfit.models.model import Model

Model.load(sys.argv[1])
print(*Model.classes_by_tag, sep="\\n")
"""


def test_load_registers_every_model_tag_in_a_new_process():
    source_paths = (ROOT_DIRECTORY / "models").rglob("*.py")
    source = "".join(path.read_text() for path in source_paths)
    defined_tags = set(re.findall(r'tag="([^"]+)"', source))
    model_path = ROOT_DIRECTORY / "tests/formats/version-2/auto.safetensors"
    command = [sys.executable, "-c", PRINT_TAGS_SCRIPT, model_path]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert defined_tags
    assert defined_tags <= set(result.stdout.splitlines())


def has_legacy_import(path):
    """Return whether the module at `path` imports `models.legacy` or anything in it."""
    return any(
        re.search(r"\blegacy\b", ast.unparse(node))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    )


def test_no_current_module_imports_legacy_classes():
    importers = {
        path.relative_to(ROOT_DIRECTORY).as_posix()
        for init_path in ROOT_DIRECTORY.glob("*/__init__.py")
        for path in init_path.parent.rglob("*.py")
        if has_legacy_import(path)
    }
    assert importers == set()
