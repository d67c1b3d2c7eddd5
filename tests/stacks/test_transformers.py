"""The Hugging Face Trainer against the same chain in a plain loop, on tiny random models."""

import doctest

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import torch_bayes as tb
from own_samplers import PlainWalk
from ranks import error_of, launch, needs_fork
from support import assert_same_bits, flat

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
from torch_bayes.integrations import transformers as integration  # noqa: E402

_generator = torch.Generator().manual_seed(1)
TOKENS, LABELS = torch.randint(20, (8, 5), generator=_generator), torch.arange(8) % 2
SETTINGS = {"lr": 0.01, "num_data": 8, "prior_precision": 2.0, "temperature": 0.01, "seed": 5}


@pytest.fixture(autouse=True)
def _no_full_collections(monkeypatch):
    """Each train() begins with one, which would take most of these tests' time."""
    monkeypatch.setattr("gc.collect", lambda: 0)


def classifier(dropout=0.0):
    torch.manual_seed(0)
    rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), dropout)
    sizes = {"vocab_size": 20, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
    config = transformers.DistilBertConfig(max_position_embeddings=5, **sizes, **rates)
    return transformers.DistilBertForSequenceClassification(config)


def deaf_classifier():
    """It takes the count of examples and ignores it, whatever this release's own model does."""

    class Deaf(transformers.DistilBertForSequenceClassification):
        def forward(self, input_ids, labels=None, **ignored):
            return super().forward(input_ids, labels=labels)

    (model := classifier()).__class__ = Deaf
    return model


def language_model():
    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 5}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **rates)
    return transformers.GPT2LMHeadModel(config)


def labels_for(model):
    if not isinstance(model, transformers.GPT2LMHeadModel):
        return LABELS
    return TOKENS.index_fill(1, torch.tensor(0), -100)  # Or the Trainer may count first tokens.


def trainer_for(model, folder, *, given=None, directory=None, strict=True, **settings):
    samples = tb.Samples(model, tb.Categorical(), directory=directory)
    defaults = {"max_steps": 8, "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    arguments = settings.pop("arguments", integration.sampling_arguments)
    pairs = zip(TOKENS, labels_for(model), strict=True)
    trainer = transformers.Trainer(
        model,
        arguments(str(folder), **defaults | settings),
        train_dataset=[{"input_ids": x, "labels": y} for x, y in pairs],
        callbacks=[integration.CollectSamples(samples, burn_in=2, every=2, strict=strict)],
        **{"optimizers": (tb.SGHMC(model.parameters(), **SETTINGS), None)}
        if given is None
        else given,
    )
    return trainer, samples


def by_hand(model, sampler=None):
    sampler, samples = sampler or tb.SGHMC(model.parameters(), **SETTINGS), tb.Samples(model)
    with samples.collect(sampler, burn_in=2, every=2):
        for _ in range(8):
            sampler.zero_grad()
            model(TOKENS, labels=labels_for(model)).loss.backward()
            sampler.step()
    return samples


IN_PARTS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (classifier, {}),
        (language_model, IN_PARTS),  # Its embedding is tied to its head.
    ],
)
def test_the_draws_are_those_of_a_plain_loop(make, settings, tmp_path):
    trainer, samples = trainer_for(make(), tmp_path, **settings)
    trainer.train()
    assert_close([samples.stack(), samples.weights], [(e := by_hand(make())).stack(), e.weights])


def test_adam_sghmc_gives_the_draws_of_a_plain_loop(tmp_path):
    def build(model):
        options = {"num_data": 8, "temperature": 0.01, "seed": 5, "warmup": 3, "eps": 1e-3}
        return tb.AdamSGHMC(model.parameters(), 1e-3, weight_decay=0.1, **options)

    model, twin = classifier(), classifier()
    trainer, samples = trainer_for(model, tmp_path, given={"optimizers": (build(model), None)})
    trainer.train()
    assert samples.steps == [4, 6, 8]
    assert_close(samples.stack(), by_hand(twin, build(twin)).stack())


def test_a_loss_that_the_trainer_would_sum_is_caught_and_the_fix_works(tmp_path):
    trainer, samples = trainer_for(deaf_classifier(), tmp_path, **IN_PARTS)
    with pytest.raises(ValueError, match=r"trainer\.model_accepts_loss_kwargs = False"):
        trainer.train()
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
    assert_close(samples.stack(), by_hand(classifier()).stack())


def test_a_loss_of_the_users_own_is_checked_too(tmp_path):
    def mean(output, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(output.logits, labels)

    def share(output, labels, num_items_in_batch):
        return mean(output, labels, None) * len(labels) / num_items_in_batch

    class Custom(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return mean(model(inputs["input_ids"]), inputs["labels"], None)

    trainer, _ = trainer_for(deaf_classifier(), tmp_path, **IN_PARTS)
    trainer.__class__ = Custom
    with pytest.raises(ValueError, match="model_accepts_loss_kwargs = False"):
        trainer.train()
    trainer, samples = trainer_for(deaf_classifier(), tmp_path, **IN_PARTS)
    trainer.compute_loss_func = mean
    with pytest.raises(ValueError, match="In compute_loss_func"):
        trainer.train()
    trainer.compute_loss_func = share
    trainer.train()
    assert_close(samples.stack(), by_hand(classifier()).stack())


def test_the_trainers_own_defaults_are_all_named_before_anything_moves(tmp_path):
    built_by_it = {"optimizer_cls_and_kwargs": (tb.SGHMC, SETTINGS)}
    model, arguments = classifier(), transformers.TrainingArguments
    trainer, _ = trainer_for(model, tmp_path, arguments=arguments, given=built_by_it)
    with pytest.raises(ValueError, match=r"(?s)max_grad_norm=0.*lr_scheduler_type.*no prior"):
        trainer.train()
    assert_same_bits(flat(model), flat(classifier()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weight_decay": 0.01}, "weight_decay is ignored"),
        ({"learning_rate": 0.5}, "learning_rate is ignored"),
        ({"lr_scheduler_type": "cosine"}, "decays to zero"),
        ({"label_smoothing_factor": 0.1}, "changes the likelihood"),
    ],
)
def test_each_harmful_setting_raises_or_warns(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        trainer_for(classifier(), tmp_path, **settings)[0].train()
    with pytest.warns(UserWarning, match=message):
        trainer_for(classifier(), tmp_path, strict=False, max_steps=1, **settings)[0].train()


def test_other_optimizers_are_refused(tmp_path):
    exact = tb.HMC((model := classifier()).parameters(), **SETTINGS)
    closing = exact, PlainWalk(model.parameters(), 0.1, 20)
    cases = [({"optimizers": (sampler, None)}, "needs a closure") for sampler in closing]
    for given, message in [({}, "found AdamW"), *cases]:
        with pytest.raises(TypeError, match=message):
            trainer_for(model, tmp_path, given=given)[0].train()


@pytest.mark.parametrize("on_disk", [False, True])
def test_an_interrupted_run_resumes_exactly(on_disk, tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 7:
                raise KeyboardInterrupt

    def prepared(name):
        folder = tmp_path / name
        settings = {"per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 5}
        directory = folder / "draws" if on_disk else None
        return trainer_for(classifier(0.2), folder, directory=directory, max_steps=10, **settings)

    trainer, unbroken = prepared("unbroken")
    trainer.train()
    broken, _ = prepared("broken")
    broken.add_callback(Interrupt())
    with pytest.raises(KeyboardInterrupt):
        broken.train()
    trainer, resumed = prepared("broken")
    trainer.train(resume_from_checkpoint=True)
    assert_same_bits([resumed.stack(), resumed.steps], [unbroken.stack(), [4, 6, 8, 10]])


def test_lora_draws_store_only_the_adapters_and_the_head(tmp_path):
    peft = pytest.importorskip("peft")

    def adapted():
        config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin", "v_lin"])
        return peft.get_peft_model(classifier(), config)

    trainer, samples = trainer_for(model := adapted(), tmp_path, directory=tmp_path / "draws")
    trainer.train()
    stored = safetensors.torch.load_file(max((tmp_path / "draws").glob("*.safetensors")))
    assert sum(map(torch.numel, stored.values())) == model.get_nb_trainable_parameters()[0]
    outputs = tb.Samples.load(tmp_path / "draws", adapted()).outputs({"input_ids": TOKENS})
    assert_close(outputs[-1], model.eval()(TOKENS).logits)
    assert_close(samples.stack(), by_hand(adapted()).stack())


def on_ranks_ddp(rank, folder):
    settings = {"per_device_train_batch_size": 4, "ddp_backend": "gloo"}
    trainer, samples = trainer_for(language_model(), folder, directory=folder / "draws", **settings)
    trainer.train()
    assert "ignores" in error_of(trainer_for(deaf_classifier(), folder, **settings)[0].train)
    other, classified = trainer_for(deaf_classifier(), folder, **settings)
    other.model_accepts_loss_kwargs = False
    other.train()
    return flat(trainer.model), samples.stack(), classified.stack()


@needs_fork
@pytest.mark.slow
def test_two_ranks_run_the_plain_loops_chain(tmp_path):
    first, second = launch([__file__], 2, tmp_path)[on_ranks_ddp]
    assert_same_bits(first, second)
    assert_close(first[1:], (by_hand(language_model()).stack(), by_hand(classifier()).stack()))


def test_the_docstrings_examples_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testmod(integration, extraglobs={"tb": tb, "torch": torch})
    assert (result.attempted > 0, result.failed) == (True, 0)
