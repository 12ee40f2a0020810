"""Sorting, grouping and merging. Blocks of rows are Arrow's tables, which pass through scratch."""
