"""Renaming a class or a field in Python must not change the model format."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from peerfit.core.serialisation import Serialisable, pack_value, unpack_value
from peerfit.models.model import Model

MODEL_PATHS = sorted(Path(__file__).parent.glob("version-*/*.safetensors"))


@dataclass(frozen=True)
class RenamedField(Serialisable):
    tag = "renamed field"
    blend_weight: float = field(metadata={"stored_name": "share"})


def test_field_is_written_and_read_under_its_stored_name():
    content = pack_value(RenamedField(0.25))
    assert b'[["share", 0.25]]' in content
    assert unpack_value(content, {RenamedField.tag: RenamedField}) == RenamedField(0.25)


def test_every_model_tag_occurs_in_a_fixture():
    Model.load(MODEL_PATHS[0])  # Imports every model class.
    defined_tags = {
        tag
        for tag, model_class in Serialisable.classes_by_tag.items()
        if model_class.__module__.startswith("peerfit.models.")
    }
    all_content = b"".join(path.read_bytes() for path in MODEL_PATHS)
    stored_tags = {tag.decode() for tag in re.findall(rb'"part": "([^"]+)"', all_content)}
    assert len(defined_tags) >= 40
    assert defined_tags <= stored_tags


@pytest.mark.parametrize("name", ["auto-open", "auto-tweedie"])
def test_current_format_is_saved_again_byte_for_byte(tmp_path, name):
    path = Path(__file__).with_name("version-2") / f"{name}.safetensors"
    Model.load(path).save(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == path.read_bytes()
