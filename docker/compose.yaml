# Two hosts that share /data, and a third container that launches the demo on them:
#     docker compose -f docker/compose.yaml run --build --rm launcher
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
  launcher:
    <<: *image
    command: mpiexec -iface eth0 -hosts host1,host2 -n 4 dosna-like demo
    depends_on:
      host1:
        condition: service_healthy
      host2:
        condition: service_healthy

volumes:
  data:
  keys:
