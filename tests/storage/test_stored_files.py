"""Files of every released format still open, and give what their writers gave."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from stored_cases import CASES, REPORTS
from torch_bayes.storage import files

STORED = Path(__file__).parents[1] / "stored"
PATHS = sorted(path for path in STORED.glob("format_*/[!.]*") if path.name != REPORTS)


def test_every_format_so_far_has_its_files():
    formats = {f"format_{version + 1}" for version in range(files.FORMAT_VERSION)}
    assert {path.parent.name for path in PATHS} == formats
    assert {path.name for path in PATHS} == CASES.keys()


@pytest.mark.filterwarnings("ignore:.*cut short at max_depth")
@pytest.mark.parametrize("path", PATHS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_file_gives_what_its_writer_gave(path, tmp_path):
    folder = shutil.copytree(path.parent, tmp_path / "copy")  # Resuming writes.
    expected = {
        key.removeprefix(f"{path.name}/"): value
        for key, value in safetensors.torch.load_file(folder / REPORTS).items()
        if key.startswith(f"{path.name}/")
    }
    # Another processor may round the noise, and the steps after a checkpoint, differently.
    found = CASES[path.name](folder / path.name)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
