"""The commands that manage identities and federations: `keygen`, `init`, `split` and `ledger`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..core.options import DEFAULT_TIMEOUT_SECONDS, FederationOptions, PartitionOptions
from .options import JsonOption, TimeoutOption, add_options
from .terminal import log_message, print_result, print_table

if TYPE_CHECKING:
    from ..peers.federation import Federation
    from ..privacy.dp.ledger import Ledger

# Longer than the default, because operators at different organisations start at different times.
INIT_TIMEOUT_SECONDS = 300.0
DEFAULT_FEDERATION_PATH = Path("federation.toml")
DEFAULT_FIRST_PORT = 7100
MAX_PORT = 65535


def generate_identity(
    name: Annotated[str, Argument(help="This peer's name in the federation.")],
    address: Annotated[
        str, Option(metavar="HOST:PORT", help="The address that the other peers connect to.")
    ],
    identity_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="The identity directory to create.")
    ],
    should_renew: Annotated[
        bool, Option("--renew", help="Keep the directory's key and ledger, and write a new card.")
    ] = False,
) -> None:
    """Create a peer's private key, and a public card (address and certificate) to share."""
    from ..peers.identity import create_identity

    identity = create_identity(name, address, identity_directory, renew=should_renew)
    print_result(str(identity.get_card_path(identity_directory)))
    log_message(
        f"Send that card to whoever runs `peerfit init`. Its fingerprint is {identity.fingerprint}."
    )
    log_message(f"Everything else in {identity_directory} is private.")


@add_options(FederationOptions)
def initialise_federation(
    options: FederationOptions,
    cards: Annotated[
        list[Path], Argument(metavar="CARD...", help="Each peer's card file, from keygen.")
    ],
    federation_path: Annotated[
        Path, Option("--out", metavar="FILE", help="The federation file to write.")
    ] = DEFAULT_FEDERATION_PATH,
    timeout_seconds: TimeoutOption = INIT_TIMEOUT_SECONDS,
) -> None:
    """Write the federation file, the configuration that all peers share."""
    from ..workflows.federation_setup import create_federation_from_cards

    federation = create_federation_from_cards(options, cards, federation_path, timeout_seconds)
    _print_federation(federation)
    if not options.classes and options.task == "auto":
        log_message("No --classes were given, so the task is regression.")
    log_message(
        f"Send {federation_path} to every peer. Its fingerprint is {federation.fingerprint}."
    )


@add_options(PartitionOptions)
def split_data(
    options: PartitionOptions,
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="The directory to write.")
    ],
    first_port: Annotated[
        int, Option("--port", metavar="FIRST", min=1, max=MAX_PORT, help="The first peer's port.")
    ] = DEFAULT_FIRST_PORT,
    host: Annotated[
        str, Option(metavar="NAME", help="The peers' host. {name} is replaced by a peer's name.")
    ] = "127.0.0.1",
    timeout_seconds: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Partition data into a ready-to-run federation, for trying the peer command."""
    from ..workflows.federation_setup import create_federation_from_data

    federation, notes = create_federation_from_data(
        options, output_directory, host, first_port, timeout_seconds
    )
    for note in notes:
        log_message(f"Note: {note}")
    _print_federation(federation)
    log_message("Run each of these commands in a separate terminal:")
    for peer_index in range(len(federation.topology.peer_names)):
        print_result(_format_peer_command(federation, peer_index, output_directory))


def _format_peer_command(federation: Federation, peer_index: int, directory: Path) -> str:
    """Return the shell command that starts one peer of the federation saved in `directory`."""
    from ..peers.consent import needs_consent
    from ..workflows.federation_setup import DATA_FILE_NAME, FEDERATION_FILE_NAME

    peer_directory = directory / federation.topology.peer_names[peer_index]
    arguments = ["peerfit", "peer", directory / FEDERATION_FILE_NAME, "--identity", peer_directory]
    if not federation.is_dealer(peer_index):
        arguments += ["--data", peer_directory / DATA_FILE_NAME]
    arguments += ["--out", peer_directory / "model"]
    if needs_consent(federation.plan):
        arguments += ["--allow", "open"]
    return shlex.join(map(str, arguments))


def _print_federation(federation: Federation) -> None:
    """Print each peer's address and neighbours, and log what a run of `federation` discloses."""
    from ..peers.consent import describe_disclosure, needs_consent

    peer_names = federation.topology.peer_names
    rows = []
    for identity, neighbour_indices in zip(
        federation.public_identities, federation.topology.neighbours, strict=True
    ):
        neighbour_names = ", ".join(peer_names[index] for index in neighbour_indices)
        rows.append((identity.name, identity.address, neighbour_names))
    print_table(("Peer", "Address", "Connects with"), rows)
    log_message(describe_disclosure(federation.plan))
    if needs_consent(federation.plan):
        log_message("Each peer's owner must agree to that, with --allow open.")
    if federation.is_dealer(len(peer_names) - 1):
        from ..strategies.plan import DEALER_NOTE

        log_message(f"{DEALER_NOTE} It runs `peerfit peer` with no --data.")


def show_ledger(
    identity_directory: Annotated[
        Path, Argument(metavar="IDENTITY", help="The identity directory that keygen created.")
    ],
    epsilon_cap: Annotated[
        float | None,
        Option(
            "--cap",
            metavar="E",
            help="Set a limit on the total epsilon, which --allow cannot override. inf removes it.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List an identity's runs, and the privacy budget that they have spent."""
    from ..peers.identity import load_key
    from ..privacy.dp.ledger import read_ledger, set_cap

    # Without this check, a mistyped path would be reported as an identity that has spent nothing.
    load_key(identity_directory)
    if epsilon_cap is not None:
        set_cap(identity_directory, epsilon_cap)
    ledger = read_ledger(identity_directory)
    if as_json:
        print(json.dumps(_build_ledger_json(ledger)))
    else:
        _print_ledger(ledger)


def _build_ledger_json(ledger: Ledger) -> dict[str, Any]:
    """Return the object that `ledger --json` prints."""
    from ..privacy.dp.accountant import DELTA

    return {
        "runs": _list_private_runs(ledger),
        "open_runs": _list_open_runs(ledger),
        "mu": ledger.spent_budget.mu,
        "epsilon": ledger.spent_budget.epsilon,
        "delta": DELTA,
        "cap": ledger.cap,
        "asked": ledger.queried_id_count,
    }


def _list_private_runs(ledger: Ledger) -> list[dict[str, Any]]:
    """Return the time, federation, mu and epsilon of each run that spent privacy budget."""
    from ..privacy.dp.accountant import compute_epsilon

    return [
        {
            "time": entry.time,
            "federation": entry.federation or None,
            "mu": entry.mu,
            "epsilon": compute_epsilon(entry.mu),
        }
        for entry in ledger.entries
        if entry.mu
    ]


def _list_open_runs(ledger: Ledger) -> list[dict[str, Any]]:
    """Return the time and federation of each run in `ledger` that no privacy budget covers.

    Such a run either added no differential privacy noise (`disclosure=open`) or was unencrypted.
    """
    from ..privacy.dp.ledger import NON_PRIVATE_RUN_NAME

    return [
        {"time": entry.time, "federation": entry.federation}
        for entry in ledger.entries
        if entry.run == NON_PRIVATE_RUN_NAME
    ]


def _print_ledger(ledger: Ledger) -> None:
    """Print the runs in `ledger` in chronological order, followed by its totals and its cap."""
    open_runs = _list_open_runs(ledger)
    rows = [
        (run["time"], run["federation"] or "not recorded", f"{run['epsilon']:.3g}")
        for run in _list_private_runs(ledger)
    ]
    rows += [(run["time"], run["federation"], "no limit") for run in open_runs]
    if rows:
        print_table(("Time (UTC)", "Federation", "Epsilon"), sorted(rows))
    print_result(f"This identity has spent {ledger.spent_budget}.")
    if open_runs:
        noun = "run" if len(open_runs) == 1 else "runs"
        print_result(
            f"That leaves out {len(open_runs)} open or unencrypted {noun}, which no budget covers."
        )
    if ledger.queried_id_count:
        print_result(f"Other peers have queried {ledger.queried_id_count:,} IDs.")
    print_result(f"The cap is epsilon {ledger.cap:g}." if ledger.cap else "There is no cap.")
