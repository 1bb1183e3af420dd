"""Serialisation without pickle, for model files and messages.

A packed value is a safetensors file. Its tensor "outline" holds the value's structure as UTF-8
JSON, which refers by name to the other tensors for numeric arrays and bytes.
"""

import dataclasses
import json
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar

import numpy as np
import safetensors.numpy

STRING_DTYPE = np.dtypes.StringDType()


class Serialisable:
    """Base class of the dataclasses that `pack_value` supports.

    A subclass registers itself with the class keyword `tag`. The tag and the stored names of the
    fields are part of the file formats. A field's stored name is its Python name, unless its
    metadata has a `stored_name`.
    """

    classes_by_tag: ClassVar[dict[str, type[Serialisable]]] = {}
    tag: ClassVar[str]

    def __init_subclass__(cls, tag: str | None = None) -> None:
        if tag is not None:
            cls.tag = tag
            Serialisable.classes_by_tag[tag] = cls


@cache
def _get_field_names(dataclass_type: Any) -> dict[str, str]:
    """Map the stored name of each field of `dataclass_type` to its Python name."""
    return {
        field.metadata.get("stored_name", field.name): field.name
        for field in dataclasses.fields(dataclass_type)
    }


def pack_value(value: Any) -> bytes:
    """Serialise `value` to bytes.

    It may be any nesting of `Serialisable` dataclasses, dicts, lists, tuples, NumPy arrays and
    scalars, bytes and JSON scalars.
    """
    arrays: dict[str, np.ndarray] = {}

    def store_array(array: np.ndarray) -> str:
        name = str(len(arrays))
        arrays[name] = np.asarray(array, order="C")
        return name

    def encode_item(item: Any) -> Any:
        match item:
            case Serialisable() if dataclasses.is_dataclass(item):
                fields = [
                    [stored_name, encode_item(getattr(item, field_name))]
                    for stored_name, field_name in _get_field_names(type(item)).items()
                ]
                return {"part": item.tag, "fields": fields}
            case np.ndarray() if item.dtype == STRING_DTYPE:
                return {"texts": item.tolist()}
            case np.ndarray():
                return {"array": store_array(item)}
            case np.generic():
                return item.item()
            case bytes():
                return {"bytes": store_array(np.frombuffer(item, np.uint8))}
            case dict():
                entries = [[encode_item(key), encode_item(entry)] for key, entry in item.items()]
                return {"dict": entries}
            case tuple():
                return {"tuple": [encode_item(entry) for entry in item]}
            case list():
                return [encode_item(entry) for entry in item]
        return item

    outline = np.frombuffer(json.dumps(encode_item(value)).encode(), np.uint8)
    return safetensors.numpy.save({"outline": outline, **arrays})


def unpack_value(
    data: bytes, allowed_classes: Mapping[str, type[Serialisable]] = Serialisable.classes_by_tag
) -> Any:
    """Deserialise `data`, which `pack_value` produced.

    `allowed_classes` maps tags to the only classes that may be constructed. Raises ValueError if
    `data` is malformed or contains any other tag.
    """

    def decode_object(item: dict[str, Any]) -> Any:
        # Popping allows only one reference to each array, so a small `data` cannot expand into a
        # much larger value.
        match item:
            case {"part": str(tag), "fields": list(fields)}:
                field_names = _get_field_names(allowed_classes[tag])
                return allowed_classes[tag](**{field_names[name]: value for name, value in fields})
            case {"array": str(name)}:
                return arrays.pop(name)
            case {"bytes": str(name)}:
                return arrays.pop(name).tobytes()
            case {"texts": list(texts)}:
                return np.array(texts, STRING_DTYPE)
            case {"dict": list(entries)}:
                return dict(entries)
            case {"tuple": list(entries)}:
                return tuple(entries)
        raise ValueError("unknown value type")

    try:
        arrays = safetensors.numpy.load(data)
        return json.loads(arrays.pop("outline").tobytes(), object_hook=decode_object)
    except (
        safetensors.SafetensorError,
        AttributeError,
        LookupError,
        TypeError,
        RecursionError,
    ) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error
