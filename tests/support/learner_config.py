"""Overrides the learner's configuration in runs that a test starts in its own process."""

from peerfit.strategies.auto.config import LearnerConfig
from peerfit.strategies.rows import auto


def override_learner_config(monkeypatch, **fields):
    """Make `auto` on a row split use a `LearnerConfig` with `fields`, until the test ends."""
    monkeypatch.setattr(auto, "DEFAULT_LEARNER_CONFIG", LearnerConfig(**fields))
