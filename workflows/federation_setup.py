"""Creating a federation file: from public identity files (`init`), or a dataset (`split`)."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..communication.topology import make_topology
from ..core.errors import InputError
from ..core.options import ExperimentOptions, FederationOptions, PartitionOptions
from ..datasets.dataset import Dataset
from ..datasets.io.csv_writer import write_dataset
from ..datasets.text import normalise_name
from ..peers.addresses import normalise_address
from ..peers.federation import Federation, validate_identities, validate_peer_count
from ..peers.identity import KEY_FILE_NAME, create_identity, read_public_identity
from ..strategies.plan import Plan, is_dealer
from .experiment import load_experiment

FEDERATION_FILE_NAME = "federation.toml"
DATA_FILE_NAME = "data.csv"


def create_federation_from_cards(
    options: FederationOptions,
    card_paths: Sequence[Path],
    output_path: Path,
    timeout_seconds: float,
) -> Federation:
    """Write a federation file for existing identities, and return the federation.

    Args:
        options: The plan and the topology.
        card_paths: The peers' public identity files, in peer order. A dealer (a column split's
            helper peer, with no data) is moved to the end.
        output_path: The federation file to write.
        timeout_seconds: How long peers wait for an unresponsive peer.
    """
    if options.target is None:
        raise InputError("Name the column to predict with `target`.")
    if options.task == "classification" and not options.classes:
        raise InputError("init reads no data, so name the classes with `classes=A,B`.")
    if options.task == "regression" and options.classes:
        raise InputError("A regression has no classes. Leave out `classes` or `task`.")
    plan = Plan.from_options(options, options.classes)
    identities = [read_public_identity(path) for path in card_paths]
    identities.sort(key=lambda identity: is_dealer(plan, identity.name))
    validate_identities(identities)
    peer_names = [identity.name for identity in identities]
    topology = make_topology(options.topology, peer_names, plan.public_seed, plan.min_peers)
    federation = Federation(plan, tuple(identities), topology, timeout_seconds)
    federation.save(output_path)
    return federation


def create_federation_from_data(
    options: PartitionOptions,
    output_directory: Path,
    host: str,
    first_port: int,
    timeout_seconds: float,
) -> tuple[Federation, tuple[str, ...]]:
    """Partition a dataset, and write a federation file and each peer's identity and data.

    Args:
        options: The data files, the plan and the partitioning.
        output_directory: Gets one subdirectory for each peer. Existing keys and privacy ledgers
            are kept.
        host: The peers' host name, in which `{name}` is replaced by each peer's name.
        first_port: The first peer's port. The others get consecutive ports.
        timeout_seconds: How long peers wait for an unresponsive peer.

    Returns:
        The federation, and notes for the user.
    """
    setup = load_experiment(ExperimentOptions(**vars(options), test=0), publishes_plan=True)
    peer_names = setup.topology.peer_names
    validate_peer_count(len(peer_names))
    addresses = [
        normalise_address(f"{host.replace('{name}', name)}:{port}")
        for port, name in enumerate(peer_names, start=first_port)
    ]
    data_paths = [output_directory / name / DATA_FILE_NAME for name in peer_names]
    input_paths = {Path(partition.source).resolve() for partition in setup.partitions}
    for path in data_paths:
        if path.resolve() in input_paths:
            raise InputError(f"{path} would be overwritten by a part of the data. Change `out`.")

    identities = []
    for name, address in zip(peer_names, addresses, strict=True):
        identity_directory = output_directory / name
        has_key = (identity_directory / KEY_FILE_NAME).exists()
        identities.append(create_identity(name, address, identity_directory, renew=has_key))
    plan = _adjust_plan_for_written_files(setup.plan, setup.partitions)
    federation = Federation(plan, tuple(identities), setup.topology, timeout_seconds)
    for peer_index, partition in enumerate(setup.partitions):
        if not federation.is_dealer(peer_index):
            write_dataset(partition, data_paths[peer_index], plan.id)
    federation.save(output_directory / FEDERATION_FILE_NAME)
    return federation, setup.notes


def _adjust_plan_for_written_files(plan: Plan, partitions: Sequence[Dataset]) -> Plan:
    """Return `plan` with the read options of the CSV files that `partitions` are written to.

    Those files have a header, no ignored column and, on a column split, an ID column. A partition
    can be too small for type inference, so the full dataset's non-numeric types are declared.
    """
    if plan.split == "columns" and plan.id is None:
        id_column = "id"
        while id_column == normalise_name(plan.target) or any(
            id_column in partition.features for partition in partitions
        ):
            id_column = f"row {id_column}"
        plan = replace(plan, id=id_column)
    columns = [column for partition in partitions for column in partition.features.columns]
    numeric_names = {
        normalise_name(column.name)
        for column in columns
        if column.column_type in ("number", "empty")
    }
    column_types = {
        column.name: column.column_type
        for column in columns
        if normalise_name(column.name) not in numeric_names
    }
    return replace(plan, header=True, ignore=(), types=column_types | plan.types)
