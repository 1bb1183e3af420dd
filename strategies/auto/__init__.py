"""The `auto` learner, used by row splits, column splits and site models. See `pipeline`."""
