# One host of a small MPI cluster. Build it from the repository's root:
#     docker build -f docker/Dockerfile -t dosna-like .
ARG BASE=debian:bookworm-slim
FROM ${BASE}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client openssh-server python3-venv \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*

COPY LICENSE README.md pyproject.toml setup.cfg /source/
COPY dosna_like /source/dosna_like
COPY backends /source/backends
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir "/source[mpich,all]" && rm -rf /source

# The password "*" matches nothing. Unlike the default "!", it does not make sshd refuse the account.
RUN useradd --create-home --uid 1000 --password '*' mpi && install -d -o mpi -g mpi /data /keys
COPY docker/sshd_config /etc/ssh/sshd_config
COPY docker/ssh_config /etc/ssh/ssh_config
COPY docker/make-keys /usr/local/bin/

USER mpi
WORKDIR /data
ENV PATH=/opt/venv/bin:$PATH
CMD ["mpiexec", "-n", "2", "dosna-like", "demo"]
