import importlib.util
import os
import shutil
import tempfile
import uuid

import pytest
from buckets import BUCKET, proxied, seaweed

# Ray must never start by itself, as it would ask the clouds' metadata services where it is.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"


@pytest.fixture(scope="session")
def s3_service(tmp_path_factory):
    """The proxy before a running server. Clients need its `environment`."""
    if not (shutil.which("weed") and importlib.util.find_spec("s3fs")):
        end = pytest.fail if os.environ.get("TYPEDTD_ALL_CLIENTS") else pytest.skip
        end("needs s3fs, and SeaweedFS's weed on PATH")
    with seaweed(tmp_path_factory.mktemp("s3")) as port, proxied(port) as proxy:
        yield proxy


@pytest.fixture
def s3(s3_service, monkeypatch):
    """The proxy, with no requests or rules yet. This process and its children talk only to it."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    for name, value in s3_service.environment.items():
        monkeypatch.setenv(name, value)
    s3_service.reset()
    return s3_service


@pytest.fixture
def bucket(s3):
    """The URL of an empty folder in the server's bucket."""
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def ray_instance(tmp_path_factory):
    """The one Ray instance of the session. It listens on loopback, and reaches nothing else."""
    if not importlib.util.find_spec("ray"):
        (pytest.fail if os.environ.get("TYPEDTD_ALL_CLIENTS") else pytest.skip)("needs ray[data]")
    from typedtd.ray import local_instance

    # A socket's path has room for about 100 characters.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        options = {"object_store_memory": 200 << 20, "_temp_dir": folder, "log_to_driver": False}
        options["_system_config"] = {"idle_worker_killing_time_threshold_ms": 600_000}
        with local_instance(num_cpus=2, **options):
            patch.undo()
            yield
