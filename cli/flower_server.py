"""The ServerApp of `flwr run`: runs `simulate` on simulated nodes, or launches real sites."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from flwr.app import Context, UserConfig
from flwr.serverapp import Grid, ServerApp
from pydantic import BaseModel, PositiveFloat, PositiveInt

from ..core.errors import InputError, RunFailed, format_settings_as_flags
from ..core.options import DEFAULT_TIMEOUT_SECONDS, ExperimentOptions, parse_flag_values
from ..core.validation import validate_values
from ..peers.flower.deployment import is_simulation, launch_sites
from ..peers.flower.relay import WORKER_STARTUP_SECONDS, relay_messages, wait_for_simulated_nodes
from ..peers.flower.run_directory import run_jobs_in_directory
from .terminal import log_message, print_result
from .training_commands import run_simulation

app = ServerApp()


class DeploymentConfig(BaseModel):
    """The only run config keys that a deployment accepts.

    Attributes:
        peers: The number of SuperNodes to wait for.
        timeout: The limit in seconds on that wait, and on each reply from a site.
    """

    peers: PositiveInt = 2
    timeout: PositiveFloat = DEFAULT_TIMEOUT_SECONDS


@app.main()
def run_server_app(grid: Grid, context: Context) -> None:
    """Run a simulation or a deployment, depending on `grid`, with the run config in `context`."""
    # An empty string is the run config's value for an option that is not set.
    run_config = {name: value for name, value in context.run_config.items() if value != ""}
    try:
        if is_simulation(grid):
            _simulate_on_grid(grid, run_config)
        else:
            _launch_deployment(grid, run_config)
    except (InputError, RunFailed, OSError) as error:
        message = format_settings_as_flags(str(error))
        log_message(f"Error: {message}")
        # Flower marks the run as failed only if the ServerApp raises an exception.
        raise RunFailed(message) from None


def _simulate_on_grid(grid: Grid, run_config: UserConfig) -> None:
    """Run `peerfit simulate` on the nodes of `grid`, with `run_config` as its options."""
    timeout_config = validate_values(
        DeploymentConfig, {"timeout": run_config.get("timeout", DEFAULT_TIMEOUT_SECONDS)}
    )
    timeout_seconds = WORKER_STARTUP_SECONDS + timeout_config.timeout
    node_ids = wait_for_simulated_nodes(grid, timeout_seconds)
    if "data" in run_config or "out" in run_config:
        log_message(f"Relative paths start from {Path.cwd()}, where the SuperLink was started.")
    option_values = parse_flag_values(ExperimentOptions, run_config)
    experiment = validate_values(ExperimentOptions, option_values)
    if experiment.peers is None and len(experiment.data) < 2:
        experiment = replace(experiment, peers=len(node_ids))
    relay = partial(relay_messages, grid, node_ids, timeout_seconds)
    runtime = partial(run_jobs_in_directory, relay)
    run_simulation(
        experiment,
        nullcontext(runtime),
        output_directory=_get_optional_path(run_config, "out"),
        test_predictions_path=_get_optional_path(run_config, "test-predictions"),
        as_json=bool(run_config.get("json")),
        should_sweep_epsilon=bool(run_config.get("sweep")),
    )


def _get_optional_path(run_config: UserConfig, key: str) -> Path | None:
    return Path(str(run_config[key])) if key in run_config else None


def _launch_deployment(grid: Grid, run_config: UserConfig) -> None:
    """Validate `run_config` as a `DeploymentConfig`, and start the sites connected to `grid`."""
    unsupported_keys = sorted(run_config.keys() - DeploymentConfig.model_fields.keys())
    if unsupported_keys:
        raise InputError(
            f"{unsupported_keys[0]} is for simulations. Each site takes its data, its key and the "
            "plan from its own node config."
        )
    deployment_config = validate_values(DeploymentConfig, run_config)
    launch_sites(grid, deployment_config.peers, deployment_config.timeout, print_result)
