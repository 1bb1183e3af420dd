"""Rules on which packages may import which, checked on the source's syntax trees."""

import ast
from pathlib import Path

import pytest

ROOT_DIRECTORY = Path(__file__).parent.parent
# Each package imports only from those before it.
LAYERS = [
    "core",
    "datasets",
    "models",
    "communication",
    "privacy",
    "strategies",
    "peers",
    "evaluation",
    "reporting",
    "workflows",
    "estimators",
    "studies",
    "cli",
]


def list_source_files(*packages):
    return [path for package in packages for path in (ROOT_DIRECTORY / package).rglob("*.py")]


def iter_imports(path):
    """Yield the absolute dotted name of everything that the module at `path` imports."""
    package = ["peerfit", *path.relative_to(ROOT_DIRECTORY).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) - node.level + 1] if node.level else []
            if node.module:
                parent.append(node.module)
            yield from (".".join([*parent, alias.name]) for alias in node.names)


def find_importers(packages, *module_names):
    """Return the files in `packages` that import any of `module_names`, or anything in them."""
    prefixes = tuple(f"{name}." for name in module_names)
    return {
        path.relative_to(ROOT_DIRECTORY).as_posix()
        for path in list_source_files(*packages)
        if any(f"{name}.".startswith(prefixes) for name in iter_imports(path))
    }


def test_every_source_package_is_a_layer():
    assert {path.parent.name for path in ROOT_DIRECTORY.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_package_does_not_import_later_layers(layer):
    later_layers = [f"peerfit.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]]
    assert find_importers([layer], "peerfit")
    assert not find_importers([layer], *later_layers)


def test_no_module_imports_a_pickling_library():
    assert not find_importers(LAYERS, "pickle", "joblib", "marshal")


def test_strategies_use_no_socket_clock_or_system_randomness():
    io_modules = ("socket", "grpc", "flwr", "time", "random", "secrets", "asyncio")
    importers = find_importers(["strategies", "communication"], *io_modules)
    # The strategies for Flower apps run in Flower's runtime, and not in peerfit's.
    assert {Path(name).parent.as_posix() for name in importers} == {"strategies/flower"}


@pytest.mark.parametrize(
    "module", ["discrete_gaussian", "mechanism", "dropout", "noise_keys", "ledger", "ledger_files"]
)
def test_strategies_do_not_import_noise_or_ledger_modules(module):
    assert (ROOT_DIRECTORY / "privacy/dp" / f"{module}.py").exists()
    assert not find_importers(["strategies"], f"peerfit.privacy.dp.{module}")


@pytest.mark.parametrize("method", ["charge_budget", "charge_and_get_key", "record_charge"])
def test_only_the_dp_package_charges_an_accountant_or_ledger(method):
    directories = {
        path.parent.relative_to(ROOT_DIRECTORY).as_posix()
        for path in list_source_files(*LAYERS)
        if f".{method}(" in path.read_text()
    }
    assert directories == {"privacy/dp"}


def test_only_the_study_commands_import_studies():
    assert find_importers(["cli"], "peerfit.studies") == {"cli/study_commands.py"}


@pytest.mark.parametrize("runtime", ["local_runtime", "process_runtime", "site", "grpc"])
def test_only_workflows_start_peers(runtime):
    assert find_importers(["workflows"], f"peerfit.peers.{runtime}")
    assert not find_importers(["cli", "estimators"], f"peerfit.peers.{runtime}")
