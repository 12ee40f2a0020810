"""Collective work on blocks: one engine that builds datasets, and the reductions."""
