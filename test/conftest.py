import pytest
import torch
from hypothesis import HealthCheck, settings
from support import BUILDERS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=80,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BUILDERS, scope="session")
def build(request):
    """Makes the record that a tensor of ids stands for, on each storage in turn."""
    return BUILDERS[request.param]
