"""Real weights, whose outliers random ones lack, through the C++ starters."""

import os

import pytest
import torch
import transformers
from binding_helpers import profiled

from autokernel_ci import apply, hits
from autokernel_ci.project.library import starter_path

NAME = "distilbert/distilgpt2"
PROMPTS = ["The first thing to measure in a slow program is", "In 1905, a clerk at the patent office in"]
NEW_TOKENS = 32


def test_greedy_generation_gives_the_same_tokens(tmp_path):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"{NAME} could not be downloaded: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = dict(tokenizer(PROMPTS, padding=True, return_tensors="pt"))
    options = {"do_sample": False, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    expected = model.generate(**inputs, **options)

    found = profiled(model, inputs | {"use_cache": False})
    for site, family in {"GPT2MLP": "fused_mlp", "LayerNorm": "layernorm"}.items():
        found.bind(tmp_path, site, starter=starter_path(family, "cpu"))
    assert torch.equal(apply(model, root=tmp_path).generate(**inputs, **options), expected)
    layers = model.config.n_layer
    assert hits(model) == {"w.GPT2MLP": NEW_TOKENS * layers, "w.LayerNorm": NEW_TOKENS * (2 * layers + 1)}
