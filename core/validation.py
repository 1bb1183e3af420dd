"""Validation of user-supplied values with pydantic."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from .errors import InputError


def validate_values[T](model_class: type[T], values: Mapping[str, Any]) -> T:
    """Return an instance of `model_class`, a dataclass or pydantic model, built from `values`.

    Raises InputError with the first validation error.
    """
    try:
        return TypeAdapter(model_class).validate_python(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        if validator_error := first_error.get("ctx", {}).get("error"):
            raise InputError(str(validator_error)) from None
        subject = ".".join(map(str, first_error["loc"]))
        if first_error["type"] != "missing":
            subject += f" = {first_error['input']!r}"
        raise InputError(f"{subject}: {first_error['msg']}.") from None
