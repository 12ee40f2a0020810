"""Collective work: `runner.run` takes a stage through all ranks into a sink."""
