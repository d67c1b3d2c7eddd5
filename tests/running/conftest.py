import pytest

from support import fixed_data, needs_cuda
from torch_bayes import SGHMC, Categorical
from torch_bayes.compiling import fusing, tracing
from torch_bayes.running import sample


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _unfused(monkeypatch):
    """The small dense networks here stand for any model. tests/fused has the fused gradient."""
    monkeypatch.setattr(fusing, "MOST_WEIGHTS", 0)


@pytest.fixture
def traced(monkeypatch):
    """Even the shortest run is traced, and on a GPU replayed."""
    monkeypatch.setattr(tracing, "_STEPS_TO_TRACE", 0)


@pytest.fixture
def run():
    """``tb.sample`` on a small classification, with defaults for every argument."""

    def run(model, data=None, likelihood=None, **options):
        def sampler(params):
            return SGHMC(params, 0.01, num_data=20, prior_precision=1.0, seed=5)

        defaults = {"sampler": sampler, "steps": 12, "every": 3, "chains": 2, "seed": 1}
        data = fixed_data() if data is None else data
        return sample(model, likelihood or Categorical(), data, **defaults | options)

    return run
