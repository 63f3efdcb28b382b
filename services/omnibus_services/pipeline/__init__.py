"""Implements the `pipeline` stage: other stages, chained as one chat model."""
