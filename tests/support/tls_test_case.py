"""A system test fixture that creates certificates."""

from pathlib import Path
from typing import NamedTuple

import grpc

from tests.support.system_test_case import SystemTestCase, run_command


class Identity(NamedTuple):
    certificate_path: Path
    key_path: Path

    def get_tls_flags(self):
        return ("--tls-cert", self.certificate_path, "--tls-key", self.key_path)


class TlsTestCase(SystemTestCase):
    def setUp(self):
        super().setUp()
        self.server_identity = self.create_identity("server")
        self.tls_flags = self.server_identity.get_tls_flags()
        self.trust_server_flags = ("--tls-ca", self.server_identity.certificate_path)

    def create_identity(self, name, issuer=None, common_name=None, key_path=None):
        """Certifies `key_path` or a new key. Without `issuer`, the result is self-signed."""
        identity = Identity(*(self.temp_directory / f"{name}.{ext}" for ext in ("pem", "key")))
        command = ["openssl", "req", "-x509", "-noenc"]
        new_key_arguments = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-key", key_path] if key_path else new_key_arguments
        command += ["-subj", f"/CN={common_name or name}", "-addext", "subjectAltName=IP:127.0.0.1"]
        command += ["-out", identity.certificate_path, "-keyout", identity.key_path]
        if issuer:
            command += ["-CA", issuer.certificate_path, "-CAkey", issuer.key_path]
        run_command(*command).check_returncode()
        return identity

    def create_credentials(self, client_identity=None):
        return grpc.ssl_channel_credentials(
            root_certificates=self.server_identity.certificate_path.read_bytes(),
            private_key=client_identity and client_identity.key_path.read_bytes(),
            certificate_chain=client_identity and client_identity.certificate_path.read_bytes(),
        )
