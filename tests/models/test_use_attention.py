"""Kernels inside transformers models, against the models' own eager attention."""

from pathlib import Path

import pytest
import torch
import transformers

import attnbench

KERNELS = Path(__file__).with_name("model_kernels.py")
SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
CONFIGS = {
    "llama": LLAMA,
    "gpt2": SIZES,
    "mistral": LLAMA | {"sliding_window": 5},
    "gemma2": LLAMA | {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 0.05},
}
TOKENS = torch.randint(3, 64, (3, 12), generator=torch.Generator().manual_seed(0))
PLACES = torch.arange(12)
PADDINGS = {
    "none": torch.ones(3, 12, dtype=torch.bool),
    "right": torch.tensor([[12], [7], [1]]) > PLACES,
    "left": torch.tensor([[0], [4], [11]]) <= PLACES,
}


def build(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.3, **CONFIGS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def logits_and_gradient(model, real):
    logits = model(TOKENS, attention_mask=real.long()).logits[real]
    return logits, torch.autograd.grad(logits.square().mean(), model.get_input_embeddings().weight)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    ("kind", "kernel"), [*((kind, "online") for kind in CONFIGS), ("llama", "sdpa"), ("llama", f"{KERNELS}:plain")]
)
def test_logits_and_gradients_are_eager_attentions(kind, kernel, padding):
    model = build(kind)
    right = logits_and_gradient(model, PADDINGS[padding])
    attnbench.use_attention(model, kernel)
    torch.testing.assert_close(logits_and_gradient(model, PADDINGS[padding]), right, atol=1e-4, rtol=1e-4)


def test_generation_through_the_cache_gives_the_same_tokens():
    model = build("llama")
    options = {"attention_mask": PADDINGS["left"].long(), "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    right = model.generate(TOKENS, **options)
    attnbench.use_attention(model, f"{KERNELS}:plain")
    assert torch.equal(model.generate(TOKENS, **options), right)


@pytest.mark.parametrize(("name", "padding"), [("leaking", "none"), ("joins_packed_sequences", "right")])
def test_the_kernel_is_really_used(name, padding):
    model = build("llama")
    right = logits_and_gradient(model, PADDINGS[padding])[0]
    attnbench.use_attention(model, f"{KERNELS}:{name}")
    assert (logits_and_gradient(model, PADDINGS[padding])[0] - right).abs().max() > 0.1


@pytest.mark.parametrize(("kind", "feature"), [("mistral", "window"), ("gemma2", "softcap|scale|window")])
def test_what_the_kernel_lacks_is_refused_by_name(kind, feature):
    model = build(kind)
    attnbench.use_attention(model, f"{KERNELS}:plain")
    with pytest.raises(NotImplementedError, match=feature):
        model(TOKENS)
