"""Generated text and its uncertainty, against whole passes of each draw with no cache."""

import pytest
import torch
from torch import nn

import torch_bayes as tb

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

PROMPT = {
    "input_ids": torch.tensor([[3, 4, 5], [6, 7, 3]]),
    "attention_mask": torch.ones(2, 3, dtype=torch.int64),
}
TOKENS = {"vocab_size": 12, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}


def gpt():
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=16, **TOKENS)
    return transformers.GPT2LMHeadModel(config)


def lora():
    config = peft.LoraConfig("CAUSAL_LM", target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    model = gpt()
    for param in model.parameters():
        nn.init.normal_(param)
    return peft.get_peft_model(model, config)


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes, **TOKENS)
    return transformers.T5ForConditionalGeneration(config)


def drawn(model):
    samples = tb.Samples(model, tb.NextToken())
    for weight in (1.0, 2.0, 0.5):
        for param in model.parameters():
            if param.requires_grad:
                nn.init.normal_(param, std=0.7)
        samples.add(weight=weight)
    return samples


def without_a_cache(samples, text):
    """The prediction at each position, and the positions that gave the new tokens."""
    x = {"input_ids": text.sequences[:, :-1]}
    if samples.model.config.is_encoder_decoder:
        prompts = PROMPT["input_ids"].repeat_interleave(len(text.sequences) // 2, 0)
        x = {"input_ids": prompts, "decoder_input_ids": x["input_ids"]}
    return samples.predict(x), (slice(None), slice(-text.tokens.shape[1], None))


@pytest.mark.parametrize("build", [gpt, lora, t5])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}],
    ids=str,
)
def test_each_token_comes_from_the_average(build, options):
    samples = drawn(build())
    text = samples.generate(PROMPT, max_new_tokens=5, **options)
    prediction, new = without_a_cache(samples, text)
    assert text.tokens.shape == (2 * options.get("num_return_sequences", 1), 5)
    for name in ("entropy", "mutual_information"):
        expected = getattr(prediction, name)[new]
        torch.testing.assert_close(getattr(text, name), expected, rtol=0, atol=1e-4)
    assert text.mutual_information.max() > 0.01
    if not options.keys() - {"use_cache"}:
        assert text.tokens.equal(prediction.probs[new].argmax(-1))


def test_one_draw_is_the_models_own_generation_and_the_model_is_left_alone():
    samples = drawn(model := lora())
    before = [param.clone() for param in model.parameters()]
    text = samples.generate(PROMPT, draw=0, max_new_tokens=5)
    assert model.training
    assert all(map(torch.equal, before, model.parameters()))
    model.load_state_dict(samples[0])
    assert text.sequences.equal(model.eval().generate(**PROMPT, max_new_tokens=5))
    assert text.mutual_information is None


def test_equal_draws_give_the_models_text_under_a_penalty():
    samples = tb.Samples(model := lora())
    samples.add(), samples.add()
    options = {"max_new_tokens": 8, "repetition_penalty": 1.5}
    assert samples.generate(PROMPT, **options).sequences.equal(
        model.eval().generate(**PROMPT, **options)
    )


def test_a_sequence_that_has_ended_has_no_uncertainty():
    samples = drawn(gpt())
    prompts = torch.arange(1, 12)[:, None]
    whole = samples.generate(prompts, max_new_tokens=5)
    end = whole.tokens[0, 0].item()
    samples.model.generation_config.eos_token_id = end
    config = transformers.GenerationConfig(max_new_tokens=5)
    text = samples.generate(prompts, generation_config=config)
    assert (goes_on := whole.tokens[:, 0] != end).any()
    assert text.entropy[0, 0] == whole.entropy[0, 0]
    assert text.entropy[0, 1:].count_nonzero() == 0 < text.entropy[goes_on, 1].min()


def test_what_cannot_be_averaged_is_refused():
    with pytest.raises(TypeError, match="no Hugging Face model"):
        drawn(nn.Linear(2, 2)).generate(PROMPT)
    with pytest.raises(ValueError, match="leave out prompt_lookup_num_tokens"):
        drawn(gpt()).generate(PROMPT, prompt_lookup_num_tokens=2)
    with pytest.raises(ValueError, match="leave out guidance_scale"):
        drawn(gpt()).generate(
            PROMPT, generation_config=transformers.GenerationConfig(guidance_scale=2)
        )
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="Pass draw="):
        drawn(peft.get_peft_model(gpt(), config)).generate(PROMPT)
