"""Files and objects, on a local disk, on a network file system or on S3."""
