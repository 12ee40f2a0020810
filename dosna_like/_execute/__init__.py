"""Collective work: `runner.run` takes a source through all ranks into a sink."""
