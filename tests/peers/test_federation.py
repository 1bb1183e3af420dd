"""Identities, cards and the federation file, through the `keygen`, `init` and `split` commands."""

import base64
import stat
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from commands import run_peerfit
from hypothesis import given
from hypothesis import strategies as st
from site_processes import create_federation_directory
from tables import write_data_file

from peerfit.core.errors import InputError
from peerfit.datasets.io.reader import read_dataset
from peerfit.peers.addresses import get_listen_address
from peerfit.peers.federation import read_federation
from peerfit.peers.identity import (
    CERTIFICATE_LIFETIME,
    create_certificate,
    create_identity,
    load_key,
    read_public_identity,
)
from peerfit.strategies.schema_agreement import build_column_declarations

PLAN_OPTIONS = ("--target", "y", "--classes", "no,yes", "--strategy", "hdssl")
INVALID_NAMES = ("", "a b", "../up", "a\n", "x" * 65)
INVALID_ADDRESSES = ("host", "host:0", "host:65536", "::1:7100", "http://host:80")


@pytest.fixture(scope="module")
def card_paths(tmp_path_factory):
    root_directory = tmp_path_factory.mktemp("identities")
    paths = []
    for port, name in enumerate(["north", "south", "Hôpital"], start=7100):
        identity = create_identity(name, f"127.0.0.1:{port}", root_directory / name)
        paths.append(identity.get_card_path(root_directory / name))
    return paths


@pytest.fixture(scope="module")
def federation_path(card_paths):
    path = card_paths[0].parent / "federation.toml"
    options = ("--topology", "line", "--set", "nodes=20", "--out", path)
    assert run_peerfit("init", *card_paths, *PLAN_OPTIONS, *options).exit_code == 0
    return path


def write_edited_copy(source_path, output_directory, old_text, new_text):
    """Copy `source_path` to edited.toml with `old_text` replaced, and return the new path."""
    text = source_path.read_text()
    assert old_text in text
    output_path = output_directory / "edited.toml"
    output_path.write_bytes(text.replace(old_text, new_text).encode())
    return output_path


def test_private_key_is_owner_only_absent_from_card_and_never_overwritten(tmp_path):
    command = ("keygen", "north", "--out", tmp_path, "--address")
    card_path = Path(run_peerfit(*command, "Example.org:7100").stdout.strip())
    key_path = tmp_path / "private.key"
    original_key = key_path.read_text()
    original_identity = read_public_identity(card_path)
    private_value = load_key(tmp_path).private_numbers().private_value

    assert stat.S_IMODE(key_path.stat().st_mode) == 0o600
    assert private_value.to_bytes(32) not in original_identity.certificate_der
    assert "PRIVATE" not in card_path.read_text()
    assert original_identity.address == "example.org:7100"

    assert run_peerfit(*command, "example.org:7200").exit_code == 2
    assert run_peerfit(*command, "example.org:7200", "--renew").exit_code == 0
    renewed_identity = read_public_identity(card_path)
    assert key_path.read_text() == original_key
    assert renewed_identity.public_key_bytes == original_identity.public_key_bytes
    assert renewed_identity.address == "example.org:7200"


@pytest.mark.parametrize(
    ("name", "address"),
    [
        *((name, "host:1") for name in INVALID_NAMES),
        *(("a", address) for address in INVALID_ADDRESSES),
    ],
)
def test_keygen_writes_nothing_for_invalid_name_or_address(tmp_path, name, address):
    assert run_peerfit("keygen", name, "--address", address, "--out", tmp_path).exit_code == 2
    assert not list(tmp_path.iterdir())


def test_listen_address_is_wildcard_unless_address_is_loopback():
    for loopback_address in ("localhost:1", "127.0.0.2:1", "[::1]:1"):
        assert get_listen_address(loopback_address) == loopback_address
    for external_address in ("peer-2:7", "192.0.2.7:7"):
        assert get_listen_address(external_address) == "[::]:7"


@given(st.text(st.characters(codec="utf-8")), st.text(st.characters(codec="utf-8")))
def test_arbitrary_text_round_trips_through_federation_file(federation_path, target, text):
    original = read_federation(federation_path)
    plan = replace(
        original.plan,
        target=f'{target}"\nencryption = "off',
        classes=(f"a{text}\x1b\x7f", "b\\"),
        ignore=(text,),
    )
    expected = replace(original, plan=plan)
    copy_path = federation_path.with_name("copy.toml")
    expected.save(copy_path)
    assert read_federation(copy_path) == expected


@pytest.mark.parametrize(
    ("old_text", "new_text", "is_digest_unchanged"),
    [
        ("\n", "\r\n", True),
        ("# A peerfit", "\ufeff# Our", True),
        ("127.0.0.1:7101", "tunnel:9", True),
        ("timeout = 300.0", "timeout = 5", True),
        ('"north south"', '"South  north"', True),
        ('nodes = "20"', "nodes = 20", True),
        ('nodes = "20"', "nodes = 21", False),
        ("colluders = 1", "colluders = 1\nseed = 1", False),
        ('"north south"', '"north Hôpital"', False),
        ('encryption = "on"', 'encryption = "off"', False),
    ],
)
def test_digest_depends_only_on_values_that_peers_must_agree_on(
    federation_path, tmp_path, old_text, new_text, is_digest_unchanged
):
    original = read_federation(federation_path)
    edited = read_federation(write_edited_copy(federation_path, tmp_path, old_text, new_text))
    assert (edited.digest == original.digest) == is_digest_unchanged


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("version = 1", "version = 3", "Upgrade peerfit"),
        ("version = 1", "", "no line such as version"),
        ("colluders = 1", "seed = ", "line"),
        ("colluders = 1", "sead = 0", "no key 'sead'"),
        ('target = "y"', "", "target"),
        ('nodes = "20"', "knots = 20", "no setting 'knots'"),
        ('encryption = "on"', "encryption = false", "'on' or 'off'"),
        ("timeout = 300.0", "timeout = inf", "timeout"),
        ('"north south",', "", "disconnected"),
        ('"north south"', '"north east"', "is not a link"),
        ('name = "south"', 'name = "NORTH"', "same name"),
        (":7101", ":7100", "same address"),
        (":7101", "", "HOST:PORT"),
        ('certificate = "MIIB', 'certificate = "MIIC', "certificate of north is damaged"),
    ],
)
def test_invalid_federation_file_error_names_file_and_cause(
    federation_path, tmp_path, old_text, new_text, expected_message
):
    edited_path = write_edited_copy(federation_path, tmp_path, old_text, new_text)
    with pytest.raises(InputError, match=rf"edited\.toml.*{expected_message}"):
        read_federation(edited_path)


def test_expired_certificate_is_reported(federation_path, card_paths, tmp_path):
    issued_at = datetime.now(UTC) - CERTIFICATE_LIFETIME - timedelta(days=2)
    expired_certificate = create_certificate(load_key(card_paths[1].parent), issued_at)
    edited_path = write_edited_copy(
        federation_path,
        tmp_path,
        read_public_identity(card_paths[1]).certificate,
        base64.b64encode(expired_certificate).decode(),
    )
    result = run_peerfit("peer", edited_path, "--identity", card_paths[0].parent, "--check")
    assert result.exit_code == 2
    assert "certificate of south expired" in result.stderr


def test_init_rejects_invalid_federations(card_paths, federation_path, tmp_path):
    first_card = card_paths[0]
    column_options = ("--target", "y", "--split", "columns")
    arguments_by_expected_message = {
        "2 to 128": (first_card, *PLAN_OPTIONS),
        "same name": (first_card, first_card.parent, *PLAN_OPTIONS),
        "not a valid card": (first_card, first_card.with_name("private.key"), *PLAN_OPTIONS),
        "federation.toml": (first_card, federation_path, *PLAN_OPTIONS),
        "--target": card_paths,
        "--classes": (*card_paths, "--target", "y", "--task", "classification"),
        "cannot collude": (*card_paths, "--target", "y", "--max-colluders", 3),
        "--id": (*card_paths, *column_options),
        "keygen dealer": (*card_paths[:2], *column_options, "--id", "id"),
        "timeout": (*card_paths, *PLAN_OPTIONS, "--timeout", "inf"),
    }
    for expected_message, arguments in arguments_by_expected_message.items():
        result = run_peerfit("init", *arguments, "--out", tmp_path / "new.toml")
        assert result.exit_code == 2, result.stderr
        assert expected_message in result.stderr
    assert not list(tmp_path.iterdir())


def test_init_overwrites_only_a_federation_file(card_paths, tmp_path):
    command = ("init", *card_paths, *PLAN_OPTIONS, "--out")
    for _ in range(2):
        assert run_peerfit(*command, tmp_path / "new.toml").exit_code == 0
    key_path = card_paths[0].with_name("private.key")
    original_key = key_path.read_text()
    assert run_peerfit(*command, key_path).exit_code == 2
    assert key_path.read_text() == original_key


def test_split_assigns_each_row_to_one_peer_and_keeps_keys_on_rerun(tmp_path):
    expected_rows = []
    for row_number in range(1, 32):
        label = "ab"[row_number % 2] if row_number % 3 else ""
        expected_rows.append(f"r{row_number},{row_number / 8},{label}")
    (tmp_path / "all.csv").write_text("\n".join(["id,x,y", *expected_rows]))
    options = (tmp_path / "all.csv", "--target", "y", "--id", "id", "--strategy", "hdssl")

    create_federation_directory(tmp_path, 3, *options)
    original = read_federation(tmp_path / "federation.toml")
    written_rows = [
        line.split(",")
        for path in tmp_path.glob("peer-*/data.csv")
        for line in path.read_text().splitlines()[1:]
    ]
    actual_rows = [f"{row_id},{float(x)},{y}" for row_id, x, y in written_rows]
    assert sorted(actual_rows) == sorted(expected_rows)

    create_federation_directory(tmp_path, 3, *options, "--host", "{name}")
    regenerated = read_federation(tmp_path / "federation.toml")
    assert regenerated.digest == original.digest
    assert regenerated.public_identities[1].address.startswith("peer-2:")


def test_split_never_overwrites_its_input(tmp_path):
    input_path = create_federation_directory(tmp_path, 2, "--strategy", "hdssl") / "peer-2/data.csv"
    original_bytes = input_path.read_bytes()
    result = run_peerfit(
        "split", input_path, "--target", "target", "--strategy", "hdssl", "--out", tmp_path
    )
    assert result.exit_code == 2
    assert input_path.read_bytes() == original_bytes


def test_format_version_1_files_are_readable():
    fixture_directory = Path(__file__).with_name("format-1")
    federation = read_federation(fixture_directory / "federation.toml")
    assert federation.public_identities[0] == read_public_identity(fixture_directory / "north.card")
    assert federation.plan.classes == ("no", "yes")
    assert federation.topology.edges == ((0, 1),)


def test_split_preserves_column_types_and_units_inferred_from_full_file(tmp_path):
    rows = [
        [f"{index} kg", "3+" if index < 9 else index % 3, 400 + index % 2, "ab"[index % 2]]
        for index in range(60)
    ]
    data_path = write_data_file(tmp_path, [["weight", "rooms", "code", "y"], *rows])
    directory = create_federation_directory(
        tmp_path / "sites", 4, data_path, "--target", "y", "--type", "code=category"
    )

    plan = read_federation(directory / "federation.toml").plan
    assert plan.types == {"rooms": "category", "code": "category"}
    site_dataset = read_dataset(directory / "peer-1/data.csv", plan.read_options)
    assert build_column_declarations(site_dataset, True) == {
        "weight": ("number", "kg"),
        "rooms": ("category", ""),
        "code": ("category", ""),
    }
