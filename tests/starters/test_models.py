import runpy
from pathlib import Path

import pytest
import torch

MODELS = Path(__file__).parents[2] / "reference" / "models"
CPU = torch.device("cpu")


def load(file):
    return runpy.run_path(str(MODELS / file))


def call(model, inputs):
    with torch.no_grad():
        return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


@pytest.mark.parametrize(
    ("file", "factory", "parameters", "shape"),
    [
        ("gpt2.py", "small", 124_439_808, (8, 1024, 50257)),
        ("gpt2.py", "tiny", 957_184, (8, 256, 1024)),
        ("llama.py", "compact", 99_496_704, (8, 2048, 32000)),
        ("llama.py", "llama_7b", 6_738_415_616, (1, 2048, 32000)),
        ("bert.py", "base", 109_482_240, (32, 512, 768)),
    ],
)
def test_sizes_match_the_published_models(file, factory, parameters, shape):
    model, inputs = load(file)[factory](torch.device("meta"))
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("meta", torch.bfloat16)}
    output = call(model, inputs)
    assert (output[0] if isinstance(output, tuple) else output).shape == shape


@pytest.mark.parametrize(("file", "factory"), [("gpt2.py", "tiny"), ("template.py", "workload")])
def test_small_models_give_ordinary_numbers_on_a_cpu(file, factory):
    output = call(*load(file)[factory](CPU))
    assert output.dtype == torch.float32 and 0.05 < output.std() < 2


@pytest.mark.parametrize(
    ("file", "sizes"), [("gpt2.py", {"positions": 16}), ("llama.py", {"mlp_width": 96, "kv_heads": 2})]
)
def test_decoders_are_causal_and_start_near_a_uniform_guess(file, sizes):
    module = load(file)
    config = module["Config"](layers=2, width=64, heads=4, vocabulary=100, **sizes)
    model, (ids,) = module["build"](config, CPU, 2, 16)
    changed = ids.clone()
    changed[:, 8] = (ids[:, 8] + 1) % 100
    before, after = model(ids), model(changed)
    torch.testing.assert_close(before[:, :8], after[:, :8])
    assert not torch.allclose(before[:, 9:], after[:, 9:])
    assert model(ids, ids.roll(-1, 1)).item() == pytest.approx(4.6, abs=0.3)


def test_rotary_is_a_complex_rotation():
    x, angles = torch.randn(2, 3, 5, 8), torch.randn(5, 4)
    rotated = torch.view_as_complex(x.unflatten(-1, (4, 2))) * torch.exp(1j * angles)
    actual = load("llama.py")["rotary"](x, angles.cos(), angles.sin())
    torch.testing.assert_close(actual, torch.view_as_real(rotated).flatten(-2))


def test_bert_ignores_padding():
    module = load("bert.py")
    model = module["Bert"](module["Config"](layers=2, width=32, heads=2, vocabulary=50))
    ids, segments = torch.randint(50, (1, 8)), torch.zeros(1, 8, dtype=torch.long)
    padded, _ = model(ids, segments, torch.arange(8)[None] < 5)
    torch.testing.assert_close(padded[:, :5], model(ids[:, :5], segments[:, :5])[0])
