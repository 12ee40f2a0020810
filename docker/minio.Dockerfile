# An S3 server with the empty bucket "demo": conda-forge's build of MinIO, which the tests use too.
FROM mambaorg/micromamba:2

RUN micromamba install --yes --name base --channel conda-forge minio-server && mkdir -p /tmp/s3/demo
ENV MINIO_UPDATE=off MINIO_BROWSER=off
CMD ["minio", "server", "/tmp/s3"]
