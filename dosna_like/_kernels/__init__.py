"""Compiled loops over arrays. Its modules load LLVM or Numba, so import them only where they run."""
