"""The finetune recipe, on tiny models in local folders, and the files that it reads."""

import json
from unittest import mock

import pytest
import safetensors.torch
import torch
from PIL import Image
from pretend import pretend

import torch_bayes as tb
from ranks import torchrun
from support import run_recipe
from torch_bayes.recipes import cli
from torch_bayes.recipes.common.errors import UsageError
from torch_bayes.recipes.finetune.data import read_images, read_texts

METHODS = ("point", "laplace", "sghmc")
WORDS = {"cold": ["ice", "snow", "frost"], "hot": ["fire", "sun", "steam"]}


@pytest.fixture
def texts(tmp_path):
    """Flags for a tiny DistilBERT, on texts whose words give their class away."""
    transformers = pytest.importorskip("transformers")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS["cold"], *WORDS["hot"]]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "model")
    sizes = {"vocab_size": len(tokens), "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}
    rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    config = transformers.DistilBertConfig(initializer_range=0.3, **sizes, **rates)
    transformers.DistilBertModel(config).save_pretrained(tmp_path / "model")
    lines = [
        f"{' '.join(words[pick] for pick in torch.randint(3, (2 + row % 3,)))},{label}\n"
        for row in range(30)
        for label, words in WORDS.items()
    ]
    (tmp_path / "texts.csv").write_text("".join(["text,label\n", *lines]))
    flags = ["--data", tmp_path / "texts.csv", "--model", tmp_path / "model"]
    return [*flags, "--batch-size", 8, "--draws", 3, "--epochs", 10]


@pytest.fixture
def images(tmp_path):
    """Flags for a tiny ResNet, on red and blue pictures of several sizes and formats."""
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet")
    config = {"architecture": "test_resnet", "pretrained_cfg": model.pretrained_cfg}
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_model(model, tmp_path / "model" / "model.safetensors")
    for channel, name in ((0, "red"), (2, "blue")):
        (folder := tmp_path / "images" / name).mkdir(parents=True)
        (folder / "._0.png").write_bytes(b"a Mac's notes")
        for index in range(20):
            pixels = torch.randint(128, (20, 16 + index, 3), dtype=torch.uint8)
            pixels[..., channel] += 127
            Image.fromarray(pixels.numpy()).save(
                folder / f"{index}.{'JPG' if index % 2 else 'png'}"
            )
    flags = ["--data", tmp_path / "images", "--model", tmp_path / "model", "--image-size", 16]
    return [*flags, "--batch-size", 8, "--draws", 3]


@pytest.mark.parametrize(
    ("task", "rate"),
    [
        ("texts", ["--adamw-lr", 0.005, "--epochs", 20]),
        ("images", ["--adamw-lr", 0.01]),
        ("texts", ["--lr", 0.02]),
    ],
)
@pytest.mark.chaotic
def test_every_method_learns_an_easy_task(task, rate, request, tmp_path):
    kind = "SGHMC" if "--lr" in rate else "AdamSGHMC"
    with mock.patch.object(tb, kind, wraps=getattr(tb, kind)) as built:
        flags = *request.getfixturevalue(task), *rate
        results = run_recipe("finetune", tmp_path / "out", *flags, plots=1)
    settings = [(call.kwargs["temperature"], call.kwargs["num_data"]) for call in built.mock_calls]
    assert settings == [(0, results["num_train"])] * (kind == "SGHMC") + [
        (0.01, results["num_train"])
    ]
    for method in METHODS:
        assert results[method]["accuracy_percent"] == 100
        assert -0.6 < results[method]["log_likelihood"] <= 0
    assert len(draws := list((tmp_path / "out").glob("draws*/*.safetensors"))) == 3
    if task == "images":  # Its statistics come from one pass over the data, in one batch.
        assert safetensors.torch.load_file(draws[0])["model.bn1.num_batches_tracked"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_on_pretend_devices(device, images, tmp_path):
    with pretend(device):
        flags = *images, "--adamw-lr", 0.01, "--device", device
        results = run_recipe("finetune", tmp_path / "out", *flags, plots=1)
    assert [results[method]["accuracy_percent"] for method in METHODS] == [100] * 3


@pytest.mark.slow
def test_two_ranks_under_torchrun_give_the_results_of_one(texts, tmp_path):
    texts += ["--adamw-lr", 0.003]
    alone = run_recipe("finetune", tmp_path / "out", *texts, plots=1)
    done = torchrun("-m", "torch_bayes.recipes", "finetune", "--out", "out", *texts, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    together = json.loads((tmp_path / "out" / "results.json").read_text())
    assert together["ranks"] == 2
    for method in METHODS:
        assert together[method] == pytest.approx(alone[method], rel=1e-2)
    assert len(list((tmp_path / "out" / "earlier-1" / "draws").glob("*.safetensors"))) == 3


@pytest.mark.slow
@pytest.mark.chaotic
def test_the_hubs_resnet_on_the_bundled_digits(tmp_path):
    timm = pytest.importorskip("timm")
    try:
        model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=10)
    except Exception as error:  # Each client has its own errors for a missing network.
        pytest.skip(f"the model hub cannot be reached ({type(error).__name__})")
    results = run_recipe("finetune", tmp_path, "--epochs", 2, "--draws", 2, plots=1)
    assert all(results[method]["accuracy_percent"] > 60 for method in METHODS)
    assert len(tb.Samples.load(tmp_path / "draws", model)) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch-size", 64], "out of the 48 to train on"),
        (["--draws", 50], "too few steps"),
        (["--lr", 1e4], "diverged. Lower --lr"),
        (["--lr", 1, "--adamw-lr", 1], "give neither"),
        (["--label-column", "class"], "--label-column"),
        (["--data", "missing.csv"], "does not exist"),
        (["--data", "."], "a folder of images for each class"),
        (["--model", "."], "Cannot load --model"),
    ],
)
def test_mistakes_get_one_line(flags, message, texts, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["finetune", *map(str, texts + flags)]) == 1
    assert message in capsys.readouterr().err


def read(tmp_path, content):
    (path := tmp_path / "file").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    examples = read_texts(path, "text", "label")
    return [(text, examples.classes[i]) for text, i in zip(*examples[:2], strict=True)]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("text,label\n", '"a, ""b""\nc",1\nNA,0\n'),
        ("\ufeffReviews\r\n\r\nid;Label;Text\r\n", '7;1;"a, ""b""\r\nc"\r\n;;\r\n8; 0 ;NA\r\n'),
        ('"A" title\ntext,,x,label,x\n', '"a, ""b""\nc",?,,1\nNA,,,0,\nText,,x,label,x\n'),
        ("text\tlabel\n", '"a, ""b""\nc"\t1\nNA\t0\n'),
        ("", '{"text": "a, \\"b\\"\\nc", "label": 1}\n{"label": 0, "text": "NA"}\n'),
    ],
)
def test_each_form_of_table_gives_the_same_examples(header, rows, tmp_path):
    assert read(tmp_path, header + 3 * rows) == 3 * [('a, "b"\nc', "1"), ("NA", "0")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,1\nb, c,0\n", "row 3, column 3: '0' has no name"),
        ('text,label\n"a,1\nb,0\n', "row 2: a quote"),
        ("text,label\na,\n", "row 2, column 'label': this is empty"),
        ("text,label\na,Yes\nb,yes\n", "'Yes' and 'yes'"),
        ("text,label\na,1\n", "two classes"),
        ("text,label\n" + 3 * "a,1\nb,0\nc,#N/A\n", "row 4.*missing value"),
        (3 * '{"text": "a", "label": 1}\n{"text": "b", "label": NaN}\n', "row 2.*missing value"),
        (3 * '{"text": "a", "label": [1]}\n{"text": "b", "label": [0, 1]}\n', "not several"),
        ('[\n  {"text": "a", "label": 1}\n]', "JSON array"),
        ("text,label\na,0.31\nb,0.7\n", "labels are classes"),
        ('{"text": "a", "label": 1}\n[1]\n', "row 2.*not a JSON object"),
        ("text,label\n、,1\n".encode("shift_jis"), "is not text in UTF-8"),
        ("text,label\ncafé,1\n".encode() + b"caf\xe9,0\n", "mixes UTF-8"),
        ("", "no header"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_place(content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content)


def test_a_broken_image_is_named_before_training(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat" / "1.png").write_bytes(b"\x89PNG")
    with pytest.raises(UsageError, match=r"1\.png"):
        read_images(tmp_path)
