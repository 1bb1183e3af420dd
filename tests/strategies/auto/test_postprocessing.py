"""No callback whose result the leader broadcasts without noise can reach a private row."""

import gc
from collections import defaultdict
from dataclasses import dataclass, field, fields, replace
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace

import numpy as np
import pytest
from column_splits import make_column_partitions, make_sign_of_sum_data, train_column_split
from federations import make_jobs
from learner_config import override_learner_config

from peerfit.datasets.builtin import make_dataset_from_arrays
from peerfit.datasets.table import Column, Table
from peerfit.peers.local_runtime import run_jobs_locally
from peerfit.privacy.dp.aggregator import Aggregator, make_local_aggregator
from peerfit.privacy.dp.queries import Histograms, Query
from peerfit.privacy.dp.sampling import RowSample
from peerfit.strategies.auto import pipeline
from peerfit.strategies.auto.glm.stages import GlmStagesConfig
from peerfit.strategies.auto.mlp import MlpConfig
from peerfit.strategies.auto.stage import Stage
from peerfit.strategies.auto.stage_planning import StageThresholds

# Each peer's counts. No released array has such a dimension in these runs.
LABELLED_COUNT = 419
UNLABELLED_COUNT = 523
ROW_COUNT = LABELLED_COUNT + UNLABELLED_COUNT
PRIVATE_LENGTHS = {LABELLED_COUNT, UNLABELLED_COUNT, ROW_COUNT}
PRIVATE_TYPES = (Aggregator, Query, RowSample, Table)

CLASSES = ("no", "yes")
BOTH_TASKS = pytest.mark.parametrize("classes", [CLASSES, ()], ids=["classification", "regression"])
GLM_STEPS = {"log histogram", "features", "means", "gradient", "line search", "influence", "check"}


def get_references(value):
    """Return the objects that `value` holds, except for modules' and classes' attributes."""
    if isinstance(value, type | ModuleType):
        return []
    if isinstance(value, FunctionType):
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__]
    if isinstance(value, np.ndarray):
        # The garbage collector does not traverse arrays.
        elements = list(value.flat) if value.dtype == object else []
        return [value.base, *elements]
    return gc.get_referents(value)


def find_private_references(callback):
    """Return a description of each object with private rows that `callback` can reach."""
    descriptions = []
    visited_by_id = {}
    pending = [callback]
    while pending:
        value = pending.pop()
        if id(value) in visited_by_id:
            continue
        visited_by_id[id(value)] = value
        if isinstance(value, PRIVATE_TYPES):
            descriptions.append(type(value).__name__)
        elif isinstance(value, np.ndarray) and PRIVATE_LENGTHS.intersection(value.shape):
            descriptions.append(f"array of shape {value.shape}")
        elif isinstance(value, list | tuple) and len(value) in PRIVATE_LENGTHS:
            descriptions.append(f"sequence of length {len(value)}")
        else:
            pending += get_references(value)
    return descriptions


@dataclass
class CallbackInspection:
    """The results of inspecting every post-processing callback of a run.

    Attributes:
        steps: The names of the steps whose callbacks were inspected.
        stages: The stages that the learner ran.
        sample_sizes: The numbers of local rows in those steps' queries.
        private_references: The results of `find_private_references`, by step.
    """

    steps: set = field(default_factory=set)
    stages: set = field(default_factory=set)
    sample_sizes: set = field(default_factory=set)
    private_references: dict = field(default_factory=partial(defaultdict, list))

    def inspect_callback(self, step, callback):
        self.steps.add(step)
        for description in find_private_references(callback):
            self.private_references[step].append(description)


@pytest.fixture
def inspection(monkeypatch):
    """Inspect each callback before and after its release. Broadcasts use the same method."""
    inspection = CallbackInspection()
    release_and_postprocess = Aggregator.release_and_postprocess
    fit_glm_stages = pipeline.fit_glm_stages

    async def inspect_and_release(aggregator, step, queries, postprocess, spec):
        inspection.sample_sizes |= {len(query.row_sample.indices) for query in queries.values()}
        inspection.inspect_callback(step, postprocess)
        release = await release_and_postprocess(aggregator, step, queries, postprocess, spec)
        inspection.inspect_callback(step, postprocess)
        return release

    def record_stages_and_fit(context, *args, **kwargs):
        inspection.stages |= context.budget.stages
        return fit_glm_stages(context, *args, **kwargs)

    monkeypatch.setattr(Aggregator, "release_and_postprocess", inspect_and_release)
    monkeypatch.setattr(pipeline, "fit_glm_stages", record_stages_and_fit)
    return inspection


def enable_optional_stages(monkeypatch, has_mlp):
    """Enable all stages on small tables. The MLP excludes anchors, pairs and triples."""
    names = [threshold.name for threshold in fields(StageThresholds)]
    minimums = {name: 0 for name in names if "_min_" in name}
    minimums["mlp_min_rows"] = 0 if has_mlp else np.inf
    override_learner_config(
        monkeypatch,
        thresholds=StageThresholds(**minimums, max_unscreened_features=4),
        glm_stages=GlmStagesConfig(default_width=8),
        mlp=MlpConfig(target_step_count=6),
    )


def train_row_split(classes, disclosure):
    """Train two peers on tables with six numeric columns, half of them sparse, and a category."""
    rng = np.random.default_rng(0)
    partitions = []
    for _ in range(2):
        x = rng.normal(size=(ROW_COUNT, 6))
        x[:, 3:] *= rng.random((ROW_COUNT, 3)) < 0.2
        y = x[:, 0] + x[:, 1] * x[:, 2]
        if classes:
            y = (y > 0).astype(float)
        y[LABELLED_COUNT:] = np.nan
        dataset = make_dataset_from_arrays("sparse", x, y, classes)
        codes = rng.integers(3, size=ROW_COUNT, dtype=np.int32)
        category = Column("colour", "category", codes, ("red", "green", "blue"))
        table = Table((*dataset.features.columns, category), ROW_COUNT)
        partitions.append(replace(dataset, features=table))
    run_jobs_locally(make_jobs(partitions, classes=classes, disclosure=disclosure))


@BOTH_TASKS
def test_callbacks_of_anchors_screening_interactions_and_trees_hold_no_rows(
    monkeypatch, inspection, classes
):
    enable_optional_stages(monkeypatch, has_mlp=False)

    train_row_split(classes, "guarded")

    assert inspection.private_references == {}
    assert inspection.stages >= {Stage.SCREENING, Stage.PAIRS, Stage.TRIPLES}
    anchor_steps = {"directions", "anchors", "anchor graph"}
    assert inspection.steps >= {*GLM_STEPS, *anchor_steps, "probe", "trees"}
    assert inspection.sample_sizes >= {LABELLED_COUNT, UNLABELLED_COUNT}


def test_callbacks_of_the_mlp_hold_no_rows(monkeypatch, inspection):
    enable_optional_stages(monkeypatch, has_mlp=True)

    train_row_split(CLASSES, "guarded")

    assert inspection.private_references == {}
    assert inspection.steps >= {*GLM_STEPS, "descent", "trees"}


def test_callbacks_of_the_forest_and_boosting_hold_no_rows(inspection):
    train_row_split(CLASSES, "open")

    assert inspection.private_references == {}
    assert inspection.stages >= {Stage.RANDOM_FOREST, Stage.GRADIENT_BOOSTING}
    assert inspection.steps >= {*GLM_STEPS, "trees"}
    assert inspection.sample_sizes >= {LABELLED_COUNT, ROW_COUNT}


@pytest.mark.parametrize("disclosure", ["guarded", "open"])
def test_callbacks_on_a_column_split_hold_no_rows(inspection, disclosure):
    x, _, y = make_sign_of_sum_data(ROW_COUNT, 6, LABELLED_COUNT)

    train_column_split(make_column_partitions(x, y, 3, CLASSES), disclosure=disclosure)

    assert inspection.private_references == {}
    assert inspection.steps >= GLM_STEPS
    assert LABELLED_COUNT in inspection.sample_sizes


@dataclass
class StatefulCallback:
    state: object

    def get_state(self):
        return self.state


def wrap_in_closure(value):
    return lambda: value


def wrap_in_default_argument(value):
    return lambda argument=value: argument


def wrap_in_partial(value):
    return partial(print, {"nested": [SimpleNamespace(value=value)]})


def wrap_in_bound_method(value):
    return StatefulCallback(value).get_state


@pytest.mark.parametrize(
    "wrap_value", [wrap_in_closure, wrap_in_default_argument, wrap_in_partial, wrap_in_bound_method]
)
def test_reference_walk_detects_a_callback_that_holds_rows(wrap_value):
    row_sample = RowSample("all", np.arange(3), 3)
    private_values = [
        make_local_aggregator(),
        row_sample,
        Query("counts", row_sample, 1, Histograms(np.zeros((3, 1), int), 2)),
        Table((), 3),
        np.zeros((2, LABELLED_COUNT)),
        np.zeros(ROW_COUNT)[:2],
        [0.0] * UNLABELLED_COUNT,
    ]

    for value in private_values:
        assert len(find_private_references(wrap_value(value))) == 1
    assert find_private_references(wrap_value(np.zeros((2, 3)))) == []


def test_inspection_detects_a_broadcast_that_holds_rows(inspection):
    y = np.ones(LABELLED_COUNT)
    broadcast = make_local_aggregator().broadcast_from_leader(
        "mean", lambda: {"mean": float(y.mean())}, {"mean": float}
    )

    with pytest.raises(StopIteration):
        broadcast.send(None)

    assert set(inspection.private_references["mean"]) == {f"array of shape {y.shape}"}
