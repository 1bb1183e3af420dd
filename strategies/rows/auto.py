"""The `auto` strategy on a row split: runs `AutoLearner` on sums over all peers' rows."""

from pydantic import Field

from ...core.errors import format_names
from ...models.model import Model
from ..auto.config import DEFAULT_LEARNER_CONFIG
from ..auto.pipeline import AutoLearner, LearnerResult
from ..auto.stage import Stage
from ..peer import Peer, Result, Strategy, public_rng
from ..plan import Plan, StrategySettings
from ..schema_agreement import negotiate_schema

NOISE_REMEDY = (
    "Add rows, labels or peers, or raise `epsilon`; or, among peers who trust each other with "
    "their rows, use `disclosure=open`."
)
UNENCRYPTED_WARNING = (
    "With encryption off, a neighbour sees a peer's share of each sum, which carries only that "
    "peer's share of the noise. The budget holds for the totals and the model alone."
)


class AutoSettings(StrategySettings):
    """The settings of `auto`. `width` scales the number of features in the GLM."""

    width: int | None = Field(None, ge=16, le=2000)


async def train_model(peer: Peer, settings: AutoSettings) -> Result:
    """Train with `settings` on the rows of `peer` and the other peers, and return the result."""
    plan = peer.plan
    schema, table, y, schema_notes = await negotiate_schema(peer)
    learner = AutoLearner(
        peer.mechanism,
        public_rng(plan, "auto"),
        settings.width,
        peer.report_progress,
        excluded_stages=set() if peer.needs_site_model else {Stage.LOCAL_REFIT},
        config=DEFAULT_LEARNER_CONFIG,
    )
    result = await learner.fit_model(table, y, schema)

    metric = "error" if plan.classes else "rmse"
    details = peer.mechanism.accountant.summarise_budget() | {
        "estimate": {"metric": metric, "together": result.estimated_loss},
        "stage": result.stage.value,
        "swamped": result.is_noise_dominated,
    }
    site_model = Model(schema, result.site_predictor) if result.site_predictor else None
    notes = (*schema_notes, *_build_notes(plan, result))
    shared_model = Model(schema, result.predictor)
    return Result(shared_model, site_model=site_model, details=details, notes=notes)


def _build_notes(plan: Plan, result: LearnerResult) -> list[str]:
    """Return the warnings for the user about the noise level and the encryption setting."""
    notes = []
    if result.is_noise_dominated:
        notes.append(f"There are so few rows that the noise swamps the model. {NOISE_REMEDY}")
    elif result.uninformative_columns:
        column_names = format_names(list(result.uninformative_columns))
        if plan.is_private:
            reason = f"too few rows share a value to show through the noise. {NOISE_REMEDY}"
        else:
            reason = "no value occurs twice."
        notes.append(f"Nothing was learned from {column_names}: {reason}")
    if plan.is_private and plan.encryption == "off":
        notes.append(UNENCRYPTED_WARNING)
    return notes


STRATEGY = Strategy(AutoSettings, train_model)
