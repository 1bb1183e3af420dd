"""The plan of a run: the public settings that all peers share, and the strategy registry."""

import importlib
from collections.abc import Sequence
from dataclasses import field, fields
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict
from pydantic.dataclasses import dataclass

from ..core.errors import InputError
from ..core.options import FileOptions, PlanOptions
from ..core.serialisation import Serialisable
from ..core.validation import validate_values
from ..datasets.dataset import Dataset, ReadOptions
from ..datasets.labels import normalise_class_name
from ..datasets.schema import Schema
from ..datasets.table import ColumnType, Table
from ..datasets.text import parse_plain_number

if TYPE_CHECKING:
    from .peer import Strategy


# Strategy name -> supported split -> the module in `strategies/<split>/` that defines STRATEGY.
STRATEGIES = {
    "auto": {"rows": "auto", "columns": "auto"},
    "hdssl": {"rows": "hdssl"},
    "vdssl": {"columns": "vdssl"},
    "dmt-scn": {"rows": "dmt_scn"},
    "dscn": {"rows": "dscn"},
    "d-lapwnn": {"rows": "d_lapwnn"},
}

# The dealer is a third peer with no data, which a two-party column split needs for training.
DEALER_NAME = "dealer"
DEALER_DATASET = Dataset(DEALER_NAME, Table((), 0))
DEALER_NOTE = (
    "Two peers need a third to multiply their columns in secret, so a dealer is added. It has no "
    "data, and serves in training only. Give it to a party that will not share its keys with "
    "either peer."
)


class StrategySettings(BaseModel):
    """The base class of a strategy's `--set` keys. A field's alias, if any, is the public key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


@dataclass(frozen=True, kw_only=True, config=PlanOptions.__pydantic_config__)
class Plan(PlanOptions, Serialisable, tag="plan"):
    """Validated `PlanOptions` with a target column. Invalid combinations raise InputError.

    An empty `classes` means regression. `disclosure` is "guarded" (differentially private) or
    "open" (no noise). It defaults to "guarded" for the strategy `auto`, and to "open" for the other
    strategies, which cannot be guarded.
    """

    target: str = field()  # pyright: ignore[reportIncompatibleVariableOverride]

    @staticmethod
    def from_options(options: PlanOptions, classes: Sequence[str]) -> Plan:
        """Return the plan for `options`, with `classes` in place of `options.classes`."""
        values = {option.name: getattr(options, option.name) for option in fields(PlanOptions)}
        values["target"] = options.target or "target"
        values["classes"] = classes
        return validate_values(Plan, values)

    def __post_init__(self) -> None:
        self._validate_strategy()
        if self.disclosure is None:
            object.__setattr__(self, "disclosure", "guarded" if self.strategy == "auto" else "open")
        self._validate_disclosure()
        self._validate_classes()
        self._validate_min_peers()
        self.parse_settings()

    def _validate_strategy(self) -> None:
        if self.strategy not in STRATEGIES:
            raise InputError(f"Unknown strategy {self.strategy!r}. Use {', '.join(STRATEGIES)}.")
        if self.split not in STRATEGIES[self.strategy]:
            (supported_split,) = STRATEGIES[self.strategy]
            raise InputError(f"The strategy {self.strategy} needs `split={supported_split}`.")

    def _validate_disclosure(self) -> None:
        if self.is_private and self.strategy != "auto":
            raise InputError(f"{self.strategy} reveals rows by design. Only auto can be guarded.")
        if self.epsilon is not None and not self.is_private:
            raise InputError("`epsilon` is a budget for guarded runs, and this one is open.")

    def _validate_classes(self) -> None:
        distinct_names = set(map(normalise_class_name, self.classes))
        if len(self.classes) == 1 or len(distinct_names) < len(self.classes):
            raise InputError(f"The classes must be two or more distinct names: {self.classes}.")

    def _validate_min_peers(self) -> None:
        if not self.min_peers:
            return
        if self.split != "rows" or not self.is_private:
            if self.split == "rows":
                reason = "two exact sums would reveal a dropped peer's contribution"
            else:
                reason = "the model needs every peer's columns"
            raise InputError(f"`min_peers` is only for guarded runs on rows: here, {reason}.")
        if self.min_peers <= self.colluders:
            raise InputError("`min_peers` must be more than `max_colluders`.")

    def validate_peer_count(self, peer_count: int) -> None:
        """Raise InputError if `colluders` or `min_peers` is out of range for `peer_count` peers."""
        if self.is_private and 1 < peer_count <= self.colluders:
            raise InputError(f"Of {peer_count} peers, {self.colluders} cannot collude.")
        lower_bound = (peer_count + 1) // 2
        if self.min_peers and not lower_bound <= self.min_peers <= peer_count:
            message = (
                f"With {peer_count} peers, `min_peers` is from {lower_bound} to {peer_count}, "
                f"not {self.min_peers}."
            )
            if self.min_peers < lower_bound:
                message += " Below half, two disconnected groups could each continue."
            raise InputError(message)

    @property
    def is_private(self) -> bool:
        """Whether the run is differentially private (`disclosure` is "guarded")."""
        return self.disclosure == "guarded"

    @property
    def is_protected_in_simulation(self) -> bool:
        """Whether simulated peers add secret noise: `is_private` holds, and `seed` is None.

        A real peer's noise is secret whatever the seed. `workflows/protection.py` has the further
        conditions that a simulation's inputs must meet.
        """
        return self.is_private and self.seed is None

    @property
    def public_seed(self) -> int:
        """The seed of all non-secret random draws: data splits, links and random features."""
        return self.seed or 0

    @property
    def read_options(self) -> ReadOptions:
        """The options for reading a data file, with the default sheet and dialect."""
        return self.make_read_options(FileOptions())

    def make_read_options(self, file_options: FileOptions) -> ReadOptions:
        """Return the options for reading a file with the sheet and dialect of `file_options`."""
        column_types: dict[str, ColumnType] = dict(self.types)
        if any(parse_plain_number(name) is None for name in self.classes):
            column_types[self.target] = "category"
        return ReadOptions(
            self.target,
            self.id,
            self.ignore,
            self.missing,
            self.header,
            column_types,
            file_options.sheet,
            file_options.dialect,
            self.is_private,
        )

    @property
    def implementation(self) -> Strategy:
        """The `Strategy` for this plan's strategy name and split, imported on first use."""
        module_name = f".{self.split}.{STRATEGIES[self.strategy][self.split]}"
        return importlib.import_module(module_name, __package__).STRATEGY

    def make_schema(self, column_types: dict[str, ColumnType]) -> Schema:
        """Return the schema of a model of this plan's target with the features `column_types`."""
        return Schema(column_types, self.target, self.classes, self.id, self.missing, self.header)

    def parse_settings(self) -> Any:
        """Return `settings` as the strategy's `StrategySettings`, or raise InputError."""
        settings_class = self.implementation.settings_class
        valid_names = [
            field_info.alias or name for name, field_info in settings_class.model_fields.items()
        ]
        for name in self.settings:
            if name not in valid_names:
                raise InputError(
                    f"{self.strategy} has no setting {name!r}. "
                    f"It has: {', '.join(valid_names) or 'none'}."
                )
        return validate_values(settings_class, self.settings)


def needs_dealer(plan: Plan, data_peer_count: int) -> bool:
    """Return whether training `plan` with `data_peer_count` data-holding peers needs a dealer.

    A dealer is a third peer with no data, which lets two peers multiply their columns in secret.
    Three or more peers act as dealers for each other.
    """
    return plan.split == "columns" and plan.strategy == "auto" and data_peer_count == 2


def is_dealer(plan: Plan, peer_name: str) -> bool:
    """Return whether `peer_name` is the dealer of `plan`: the helper peer that has no data.

    Only column splits reserve `DEALER_NAME`.
    """
    return plan.split == "columns" and peer_name == DEALER_NAME
