import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest


class KeyPair(NamedTuple):
    certificate_path: Path
    key_path: Path


@pytest.fixture(scope="session")
def create_key_pair(tmp_path_factory):
    """Return a function that writes a new self-signed certificate for 127.0.0.1, and its key."""

    def write_key_pair():
        directory = tmp_path_factory.mktemp("key-pair")
        key_pair = KeyPair(directory / "certificate.pem", directory / "key.pem")
        options = (
            "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
            "-subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(
            ["openssl", "req", *options.split(), "-out", key_pair.certificate_path, "-keyout", key_pair.key_path],
            check=True,
            capture_output=True,
        )
        return key_pair

    return write_key_pair


@pytest.fixture(scope="session")
def server_key_pair(create_key_pair):
    return create_key_pair()
