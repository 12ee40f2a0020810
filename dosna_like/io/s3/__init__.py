"""Objects on an S3 server."""
