# Sourced by the scripts beside it. `prepare EXTRAS` makes the virtual environment on first use, and enters it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
unset PYTHONDONTWRITEBYTECODE # Each of the many jobs that tests start would compile the package anew.
venv=${DOSNA_LIKE_VENV:-$root/.venv}

prepare() {
    local extra
    for extra in ${1//,/ }; do
        cmp -s "$root/setup.cfg" "$venv/installed-$extra" && continue
        if [ ! -x "$venv/bin/pip" ]; then
            "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
                { echo "dosna_like needs Python 3.11 or newer; name one with PYTHON=..." >&2; exit 1; }
            "${PYTHON:-python3}" -m venv "$venv"
        fi
        echo "Installing dosna_like[$1] into $venv; the first time takes a few minutes." >&2
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --editable "$root[$1]" >&2
        for extra in ${1//,/ }; do cp "$root/setup.cfg" "$venv/installed-$extra"; done
    done
    export PATH="$venv/bin:$PATH"
}

# Puts `on-s3` and MinIO on the PATH. Status 77 means that this machine cannot hold the server.
prepare_s3() {
    export PATH="$PATH:$root/scripts/testbeds:$venv/minio/bin"
    if [ "$(id -u)" != 0 ] || ! unshare --net --mount --pid --fork true || ! command -v minio micromamba >/dev/null; then
        echo "The S3 server cannot run here: it needs root, namespaces, and minio or micromamba" >&2
        return 77
    fi
    command -v minio >/dev/null || micromamba create --yes --quiet --prefix "$venv/minio" -c conda-forge minio-server >&2
    command -v ip >/dev/null || install_packages iproute2
}

# Installs those of Debian's packages that are missing.
install_packages() {
    if [ "$(dpkg-query --show --showformat '${db:Status-Status}\n' "$@" 2>&1 | sort -u)" != installed ]; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
    fi
}
