# Two hosts that share /data, and a third container that launches the demo on them:
#     docker compose -f docker/compose.yaml run --build --rm launcher
# Or, with its store on a MinIO server that only these containers reach:
#     docker compose -f docker/compose.yaml run --build --rm s3-launcher
#     docker compose -f docker/compose.yaml down
name: dosna-like

x-image: &image
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  volumes:
    - data:/data
    - keys:/keys

x-host: &host
  <<: *image
  command: /usr/sbin/sshd -D -e
  shm_size: 2gb # Docker's default of 64 MB is too little for MPI and the memory backend.
  depends_on:
    keys:
      condition: service_completed_successfully
  healthcheck:
    test: ssh localhost true
    interval: 2s
    retries: 15

services:
  keys:
    <<: *image
    command: make-keys
  host1: *host
  host2: *host
  launcher: &launcher
    <<: *image
    command: mpiexec -iface eth0 -hosts host1,host2 -n 4 dosna-like demo
    depends_on:
      host1:
        condition: service_healthy
      host2:
        condition: service_healthy
  s3:
    build:
      context: .
      dockerfile: minio.Dockerfile
    environment:
      MINIO_ROOT_USER: demokey
      MINIO_ROOT_PASSWORD: demosecret
    healthcheck:
      test: bash -c 'echo >/dev/tcp/127.0.0.1/9000'
      interval: 2s
      retries: 15
  s3-launcher:
    <<: *launcher
    command: mpiexec -iface eth0 -hosts host1,host2 -n 4 dosna-like demo --output s3://demo/run
    environment: # mpiexec passes them on to the ranks.
      AWS_ENDPOINT_URL: http://s3:9000
      AWS_ACCESS_KEY_ID: demokey
      AWS_SECRET_ACCESS_KEY: demosecret
      DOSNA_LIKE_SCRATCH: /data
    depends_on:
      host1:
        condition: service_healthy
      host2:
        condition: service_healthy
      s3:
        condition: service_healthy

volumes:
  data:
  keys:
