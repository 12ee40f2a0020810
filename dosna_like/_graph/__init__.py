"""Sources that need no file and no other rank: arrays, caches, and all that is derived from other sources."""
