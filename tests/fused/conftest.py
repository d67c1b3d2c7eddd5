import pytest

from torch_bayes.compiling import fusing, tracing


@pytest.fixture
def fused(monkeypatch):
    """Even the shortest run is fused. The list says for each run whether it was."""
    monkeypatch.setattr(tracing, "_STEPS_TO_TRACE", 0)
    found, attempt = [], fusing.Fusing.fused

    def noting(*arguments):
        found.append((dense := attempt(*arguments)) is not None)
        return dense

    monkeypatch.setattr(fusing.Fusing, "fused", noting)
    return found
