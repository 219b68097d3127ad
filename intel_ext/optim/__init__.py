"""Optimizers that go with an optimized model."""
