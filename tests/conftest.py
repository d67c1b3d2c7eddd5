import pytest
import torch
from hypothesis import HealthCheck, settings

from torch_bayes import checks

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# The tensors are small, and spinning threads slow a busy machine many times over.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _validation():
    """A test that calls ``torch.compile`` leaves this off for those that follow."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture
def small_memory(monkeypatch):
    """A machine on which one result may take 100 kB."""
    monkeypatch.setattr(checks, "memory_limit", lambda: 100_000)
