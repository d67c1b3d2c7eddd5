"""The public API gives the CPU's results on a pretend GPU, and on a real one where there is one."""

import inspect
import re
from unittest import mock

import journeys
import pytest
import torch
from pretend import pretend, uncompiled
from torch.utils._pytree import tree_flatten

import torch_bayes as tb

REFUSED_ON_APPLES = ("laplace", "infinite", "own_loop-dense", "-full", "NegativeBinomial")
SLOW = ("posterior_in", "exact_", "diagnostics", "sample_under", "sample-N", "sample-P", "sample-d")
SLOW += (
    "sample-MA",
    "sample-R",
    "sample-SGH",
    "sample-SGN",
    "pairs",
    "box",
    "unlabelled",
    "graphs",
    "storing",
    "generating",
)
#: These draw from a real device's own generator, which has other numbers than the CPU's.
OWN_RANDOM_NUMBERS = ("distilling", "teacher", "penalty", "diagnostics", "suggest")
#: Classes that the journeys meet only as results, bases or protocols.
NEVER_BUILT = """
    Adjustment Advice Calibration Comparison Convergence DivergenceError Evidence Finding Generation
    Integrator Likelihood MinibatchSampler ModelScore Move Posterior Prediction Sampler ScaleTuning
    Transition Tuning Verdict
""".split()  # noqa: SIM905
NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] * any(word in name for word in SLOW))
    for name in journeys.JOURNEYS
]


def results(name, device, folder):
    torch.manual_seed(0)
    (folder := folder / device).mkdir()
    found = tree_flatten(journeys.JOURNEYS[name](device, folder))[0]
    return [own.detach().cpu().double().clone() if torch.is_tensor(own) else own for own in found]


def assert_as_on_the_cpu(name, device, expected, folder):
    if device == "mps" and any(word in name for word in REFUSED_ON_APPLES):
        with pytest.raises(TypeError, match=r"needs float64, which Apple's .* model\.cpu\(\)"):
            results(name, device, folder)
        return
    for found, wanted in zip(results(name, device, folder), expected, strict=True):
        if isinstance(wanted, str):
            assert found == wanted
        else:
            torch.testing.assert_close(found, wanted, rtol=2e-3, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", NAMES)
def test_on_pretend_devices(name, tmp_path):
    with mock.patch.object(torch, "compile", uncompiled):
        expected = results(name, "cpu", tmp_path)
    for device in ("cuda", "mps"):
        with pretend(device):
            assert_as_on_the_cpu(name, device, expected, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_on_a_real_device(tmp_path, subtests):
    device = torch.accelerator.current_accelerator().type
    for name in journeys.JOURNEYS:
        differs = any(word in name for word in OWN_RANDOM_NUMBERS)
        with subtests.test(name):
            (folder := tmp_path / name).mkdir()
            if differs:
                results(name, device, folder)
            else:
                assert_as_on_the_cpu(name, device, results(name, "cpu", folder), folder)


def test_every_public_class_has_a_journey():
    source, members = inspect.getsource(journeys), vars(tb)
    classes = {name for name in tb.__all__ if isinstance(members[name], type)}
    assert {name for name in classes if not re.search(rf"tb\.{name}\b", source)} <= set(NEVER_BUILT)
