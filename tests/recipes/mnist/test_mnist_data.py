import functools
import gzip
import hashlib
import http.server
import struct
import threading

import pytest
import torch

from support import assert_same_bits
from torch_bayes.recipes.common.digits import read_bundled
from torch_bayes.recipes.common.errors import UsageError
from torch_bayes.recipes.mnist.data import download, read_folder

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def test_reads_pixels_and_labels_in_order(data):
    train, test = read_folder(data)
    assert (train.images.shape, test.images.shape) == ((240, 784), (50, 784))
    assert torch.equal(train.images.argmax(1), 2 * 28 * train.labels)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    "rename",
    [
        "{}".format,
        "{}.gz".format,
        "raw/{}".format,
        "MNIST/raw/{}".format,
        "{0}/{0}".format,
        str.upper,
        lambda name: name.replace("-idx", ".idx"),
    ],
)
def test_every_layout_gives_the_same_digits_and_is_not_written_to(
    tmp_path, data, idx_files, rename, zipped
):
    folder = tmp_path / "other"
    for name, content in idx_files.items():
        (path := folder / rename(name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content) if zipped else content)
    before = sorted(folder.rglob("*"))
    assert_same_bits(read_folder(folder), read_folder(data))
    assert sorted(folder.rglob("*")) == before


def with_header(content, *numbers):
    return struct.pack(f">{len(numbers)}I", *numbers) + content[4 * len(numbers) :]


def with_flipped_bit(content, index):
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        (IMAGES, lambda content: content[:-1], "truncated"),
        (IMAGES, lambda content: b"", "truncated"),
        (IMAGES, lambda content: content + b"\0", "too long"),
        (IMAGES, lambda content: gzip.compress(content)[:-20], "truncated or corrupt"),
        (IMAGES, lambda content: with_flipped_bit(gzip.compress(content), 9000), "corrupt"),
        (IMAGES, lambda content: b"<html>403 Forbidden</html>", "not an idx file of images"),
        (IMAGES, lambda content: with_header(content, 0x803, 2**31), "claims 2,147,483,648"),
        (IMAGES, lambda content: with_header(content, 0x803, 240, 14, 56), "not 28×28"),
        (LABELS, lambda content: with_header(content, 0x801, 239)[:-1], "240 images.*239 labels"),
        (LABELS, lambda content: content[:-1] + b"\x0a", "label 10, not a digit"),
    ],
)
def test_a_spoiled_file_is_named(data, idx_files, name, spoil, message):
    (data / "MNIST" / "raw" / f"{name}.gz").write_bytes(spoil(idx_files[name]))
    with pytest.raises(UsageError, match=message) as caught:
        read_folder(data)
    assert name in str(caught.value)


def test_a_missing_folder_or_file_is_named(data):
    with pytest.raises(UsageError, match=r"does not exist.*--download"):
        read_folder(data / "nowhere")
    (data / "MNIST" / "raw" / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(UsageError, match="has no t10k-labels-idx1-ubyte"):
        read_folder(data)


@pytest.mark.usefixtures("_digits_read_once")
def test_the_bundled_digits_are_balanced_mixed_and_apart():
    train, test = read_bundled()
    assert (train.labels.bincount().tolist(), test.labels.bincount().tolist()) == (
        [400] * 10,
        [100] * 10,
    )
    assert len(train.labels[-666:].unique()) == 10
    assert len(torch.cat([train.images, test.images]).unique(dim=0)) == 5000


def test_download_from_a_local_mirror(tmp_path, data, monkeypatch):
    from torchvision.datasets import MNIST

    raw = data / "MNIST" / "raw"
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=raw)
    sums = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in raw.iterdir()]
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(MNIST, "resources", sums)
        try:
            download(tmp_path / "fetched")
            monkeypatch.setattr(MNIST, "resources", [("missing.gz", "0")])
            download(data)  # What is there is not fetched again.
            with pytest.raises(UsageError, match="Could not download"):
                download(tmp_path / "failed")
        finally:
            server.shutdown()
    assert_same_bits(read_folder(tmp_path / "fetched"), read_folder(data))
