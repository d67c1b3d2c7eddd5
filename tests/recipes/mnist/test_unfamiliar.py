"""``torch-bayes unfamiliar``, as a user runs it."""

import pytest
import torch

from support import run_recipe
from torch_bayes.recipes.mnist import unfamiliar

IMAGES = "t10k-images-idx3-ubyte"


@pytest.fixture
def fashion(data, idx_files):
    """The made-up digits, turned on their side."""
    images = torch.frombuffer(bytearray(idx_files[IMAGES][16:]), dtype=torch.uint8).view(-1, 28, 28)
    (raw := data / "FashionMNIST" / "raw").mkdir(parents=True)
    (raw / IMAGES).write_bytes(idx_files[IMAGES][:16] + images.mT.numpy().tobytes())
    return raw / IMAGES


def test_each_method_is_scored_by_what_it_has(data, fashion, tmp_path, capsys):
    flags = ["--data", data, "--steps", 10, "--student-steps", 15]
    results = run_recipe("unfamiliar", tmp_path / "out", *flags, plots=2)
    assert results["unfamiliar"] == "Fashion-MNIST"
    assert results["plain_student"]["auroc_mutual_information"] is None
    printed = capsys.readouterr().out
    for result in (results["teacher"], results["epistemic_student"]):
        assert f"{result['auroc_entropy']:.3f}{result['auroc_mutual_information']:7.3f}" in printed
        for images, entropy in result["mean_entropy"].items():
            assert 0 < result["mean_mutual_information"][images] < entropy


def test_validating_never_reads_the_clothes_and_their_absence_is_told(data, fashion, capsys):
    fashion.write_bytes(b"unreadable")
    flags = {"data": data, "download": False}
    _, held_out, turned, name = unfamiliar.load_data(flags | {"validate": True})
    assert (len(held_out.labels), turned.shape, name) == (40, (40, 784), "turned digits")
    fashion.unlink()
    assert unfamiliar.load_data(flags | {"validate": False})[3] == "turned digits"
    assert "no FashionMNIST" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.chaotic
def test_on_the_bundled_digits_the_student_comes_close_to_its_teacher(tmp_path):
    results = run_recipe("unfamiliar", tmp_path, "--steps", 1500, "--student-steps", 1500, plots=2)
    teacher, student = (
        results[name]["auroc_mutual_information"] for name in ("teacher", "epistemic_student")
    )
    assert teacher > 0.8
    assert student > teacher - 0.02
