"""Benchmarks: each measures driftline beside its baselines, in one run."""
