"""Option declarations, shared by the command line, the Flower app and the Python API.

`--help` imports this module, so it has no slow imports. `core.validation` validates the values.
"""

import csv
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from annotated_types import Ge, Gt, Interval

from .errors import InputError

DEFAULT_PEER_COUNT = 4
DEFAULT_TIMEOUT_SECONDS = 60.0
MIN_TIMEOUT_SECONDS = 0.1

Split = Literal["rows", "columns"]
RuntimeName = Literal["local", "processes", "flower"]


@dataclass(frozen=True)
class OptionMetadata:
    """How an option appears on the command line. It is the last item of a field's `Annotated`.

    Attributes:
        metavar: The placeholder for the value in `--help`.
        help: The help text.
        flag_name: The flag's name, if it differs from the field's.
        is_positional: Whether the option is a positional argument instead of a flag.
    """

    metavar: str
    help: str
    flag_name: str | None = None
    is_positional: bool = False


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """Options that are identical at all peers. The field names are federation file keys."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "allow_inf_nan": False}

    target: Annotated[str | None, OptionMetadata("COL", "The column to predict.")] = None
    classes: Annotated[tuple[str, ...], OptionMetadata("A,B,...", "The class names.")] = ()
    id: Annotated[str | None, OptionMetadata("COL", "The column that identifies a row.")] = None
    ignore: Annotated[tuple[str, ...], OptionMetadata("COL", "A column to exclude.")] = ()
    missing: Annotated[
        tuple[str, ...], OptionMetadata("VALUE", "A missing value marker, such as -200.")
    ] = ()
    types: Annotated[
        dict[str, Literal["number", "category", "date", "text"]],
        OptionMetadata(
            "COL=KIND", "Override a column's inferred type: number, category, date or text.", "type"
        ),
    ] = field(default_factory=dict)
    header: Annotated[
        bool, OptionMetadata("", "The first row is data, not column names.", "no-header")
    ] = True
    split: Annotated[
        Split, OptionMetadata("NAME", "Whether peers hold different rows or columns.")
    ] = "rows"
    strategy: Annotated[
        str, OptionMetadata("NAME", "auto, hdssl, vdssl, dmt-scn, dscn or d-lapwnn.")
    ] = "auto"
    settings: Annotated[
        dict[str, bool | int | float | str],
        OptionMetadata("KEY=VALUE", "A setting of the strategy.", "set"),
    ] = field(default_factory=dict)
    disclosure: Annotated[
        Literal["guarded", "open"] | None,
        OptionMetadata(
            "NAME", "guarded (auto's default) adds differential privacy noise; open does not."
        ),
    ] = None
    epsilon: Annotated[
        float | None,
        Gt(0),
        OptionMetadata("E", "The privacy budget epsilon, at delta 1e-5. Default: 4.4."),
    ] = None
    colluders: Annotated[
        int,
        Ge(1),
        OptionMetadata(
            "N",
            "How many peers may collude without weakening the privacy guarantee.",
            "max-colluders",
        ),
    ] = 1
    min_peers: Annotated[
        int | None,
        Ge(2),
        OptionMetadata("N", "Finish the run if at least this many peers remain. Default: all."),
    ] = None
    encryption: Annotated[
        Literal["on", "off"],
        OptionMetadata("on|off", "Whether traffic is encrypted. off is for demonstrations."),
    ] = "on"
    seed: Annotated[
        int | None,
        Ge(0),
        OptionMetadata(
            "N", "Random seed for splits and features, and for the noise of a simulation."
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class FederationOptions(PlanOptions):
    """`PlanOptions`, plus the task and the topology, which are needed to create a federation."""

    task: Annotated[
        Literal["auto", "classification", "regression"],
        OptionMetadata("NAME", "auto, classification or regression."),
    ] = "auto"
    topology: Annotated[
        str,
        OptionMetadata("NAME|FILE", "random, ring, line, star, complete, or an edge list file."),
    ] = "random"


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """Options for reading a peer's local files. They may differ between peers."""

    sheet: Annotated[str | None, OptionMetadata("NAME", "The workbook sheet to read.")] = None
    dialect: Annotated[
        tuple[Literal["decimal-point", "decimal-comma", "day-first", "month-first"], ...],
        OptionMetadata(
            "NAME", "For ambiguous values: decimal-point, decimal-comma, day-first or month-first."
        ),
    ] = ()


@dataclass(frozen=True, kw_only=True)
class PartitionOptions(FileOptions, FederationOptions):
    """Options for a simulated federation, and for partitioning data among its peers."""

    data: Annotated[
        tuple[str, ...], OptionMetadata("[DATA]...", "The data files.", is_positional=True)
    ] = ()
    peers: Annotated[
        int | None,
        OptionMetadata(
            "N", f"The number of peers to split one file among. Default: {DEFAULT_PEER_COUNT}."
        ),
    ] = None
    labelled: Annotated[
        float | None,
        Interval(gt=0, le=1),
        OptionMetadata("F", "Keep this fraction of the labels, and hide the rest."),
    ] = None
    skew: Annotated[
        float | None,
        Gt(0),
        OptionMetadata("A", "Dirichlet concentration of label skew: smaller is more uneven."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ExperimentOptions(PartitionOptions):
    """The options of `simulate` and `audit`."""

    test: Annotated[
        Annotated[float, Interval(ge=0, lt=1)] | Path,
        OptionMetadata(
            "F|FILE",
            "The test set: a fraction of the labelled rows, or a file. 0 skips the comparison.",
        ),
    ] = 0.25


@dataclass(frozen=True, kw_only=True)
class SiteOptions(FileOptions):
    """The options of `peer`, which each site sets independently."""

    federation: Annotated[
        Path,
        OptionMetadata(
            "FEDERATION", "The federation file that all peers share.", is_positional=True
        ),
    ]
    identity: Annotated[Path, OptionMetadata("DIR", "The identity directory that keygen created.")]
    data: Annotated[
        Path | None, OptionMetadata("FILE", "This peer's data file. A dealer has none.")
    ] = None
    out: Annotated[
        Path | None,
        OptionMetadata("DIR", "Where to save the model and its report, or the predictions."),
    ] = None
    test: Annotated[
        Annotated[float, Interval(ge=0, lt=1)] | Path,
        OptionMetadata(
            "F|FILE",
            "A local test set, to compare with training alone: a fraction of rows, or a file.",
        ),
    ] = 0
    allow: Annotated[
        tuple[str, ...],
        OptionMetadata(
            "open|rerun",
            "Consent to a run that can reveal rows, or to spending more privacy budget.",
        ),
    ] = ()
    predict: Annotated[
        Path | None,
        OptionMetadata("DIR", "Predict jointly, with this peer's part of a column split's model."),
    ] = None
    max_ids: Annotated[
        int | None,
        Ge(1),
        OptionMetadata(
            "N", "On a column split: the maximum number of IDs that another peer may submit."
        ),
    ] = None
    listen: Annotated[
        str | None,
        OptionMetadata(
            "HOST:PORT", "The address to bind, if not this peer's address in the federation file."
        ),
    ] = None
    timeout: Annotated[
        float | None,
        Ge(MIN_TIMEOUT_SECONDS),
        OptionMetadata(
            "SECONDS", "Timeout for an unresponsive peer. Default: the federation file's."
        ),
    ] = None


@dataclass(frozen=True)
class Flag:
    """An option as it appears on the command line or in Flower's run config.

    Attributes:
        name: The flag's name, without the leading dashes.
        field_name: The name of the field in the options class.
        value_type: The field's type without its parameters, such as `tuple` for `tuple[str, ...]`.
        default: The field's default, or `dataclasses.MISSING`.
        metadata: The help text and related settings.
    """

    name: str
    field_name: str
    value_type: type
    default: Any
    metadata: OptionMetadata

    @property
    def is_repeatable(self) -> bool:
        """Whether the flag may be repeated: true for tuple and dict options, except `classes`."""
        return self.value_type in (tuple, dict) and self.field_name != "classes"

    def parse_value(self, raw_value: Any) -> Any:
        """Convert the flag's `raw_value` to the field's value, ready for validation by pydantic.

        A collection is given as a list, or as one comma-separated string as in Flower's config.
        """
        if self.value_type is bool:
            # Setting a boolean flag inverts the default: `--no-header` makes `header` false.
            return bool(raw_value) != self.default
        if self.value_type not in (tuple, dict):
            return str(raw_value)
        if isinstance(raw_value, list | tuple):
            items = raw_value
        else:
            cells = next(csv.reader([str(raw_value)], skipinitialspace=True))
            items = [cell.strip() for cell in cells]
        return items if self.value_type is tuple else self._parse_pairs(items)

    def _parse_pairs(self, items: Iterable[str]) -> dict[str, str]:
        """Parse `items` of the form KEY=VALUE. The key may itself contain an equals sign."""
        pairs = {}
        for item in items:
            if "=" not in item:
                raise InputError(f"--{self.name} takes {self.metadata.metavar}, not {item!r}.")
            key, value = item.rsplit("=", 1)
            pairs[key.strip()] = value.strip()
        return pairs


def list_flags(options_class: type) -> list[Flag]:
    """Return a flag for each field of the dataclass `options_class`, in declaration order."""
    flags = []
    for option_field in fields(options_class):
        value_type, *_constraints, metadata = get_args(option_field.type)
        flags.append(
            Flag(
                name=metadata.flag_name or option_field.name.replace("_", "-"),
                field_name=option_field.name,
                value_type=get_origin(value_type) or value_type,
                default=option_field.default,
                metadata=metadata,
            )
        )
    return flags


def parse_flag_values(options_class: type, raw_values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `raw_values`, keyed by flag name, to field values of `options_class`.

    The result is keyed by field name. Flags that are absent or None are omitted.
    """
    return {
        flag.field_name: flag.parse_value(raw_values[flag.name])
        for flag in list_flags(options_class)
        if raw_values.get(flag.name) is not None
    }
