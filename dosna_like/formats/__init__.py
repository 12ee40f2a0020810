"""File formats: read-only sources over users' files, and the writers behind export."""
