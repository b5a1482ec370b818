"""The path and the environment of the package's binary."""

import importlib.util
import os

BINARY_PATH = os.path.join(os.path.dirname(__file__), "_native", "bin", "caravan")

# The bundled libcurl has this path compiled in.
DEBIAN_CA_FILE = "/etc/ssl/certs/ca-certificates.crt"


def find_nvidia_library_directories() -> list[str]:
    """Returns the directories of cuBLASLt, the CUDA runtime and NCCL in NVIDIA's wheels."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else None
    paths = [os.path.join(root, name, "lib") for root in roots or () for name in ("cu13", "nccl")]
    return [path for path in paths if os.path.isdir(path)]


def build_environment() -> dict[str, str]:
    environment = dict(os.environ)
    if directories := find_nvidia_library_directories():
        # An empty entry would make the loader search the working directory.
        entries = filter(None, [*directories, environment.get("LD_LIBRARY_PATH")])
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(entries)
    has_ca_setting = environment.get("SSL_CERT_FILE") or environment.get("SSL_CERT_DIR")
    if not has_ca_setting and not os.path.exists(DEBIAN_CA_FILE):
        import certifi

        environment["SSL_CERT_FILE"] = certifi.where()
    return environment
