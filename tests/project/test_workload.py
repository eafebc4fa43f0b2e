"""Workloads from a factory, and from a Hugging Face folder with no code."""

import sys
from pathlib import Path

import pytest
import stock_models
import torch
import transformers as hf
from torch.testing import assert_close

from autokernel_ci.project.config import Config, Project
from autokernel_ci.project.workload import load_workload
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.tensors import count_bytes

HEADER = """import torch
from torch import nn
class Net(nn.Linear):
    def __init__(self, finish=lambda y: y):
        super().__init__(4, 2)
        self.finish = finish
    def forward(self, x):
        return self.finish(super().forward(x))
x = torch.ones(3, 4)
def make(device):
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(body=None, file="nets.py", **entry):
        if body is not None:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(f"{HEADER}    {body}\n")
            entry.setdefault("factory", f"{file}:make")
        project = Project(tmp_path, Config.model_validate({"workloads": {"w": entry}}))
        return load_workload(project, "w", torch.device("cpu"))

    before = set(sys.modules)
    yield load
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in ("nets", "pack", "my-nets"):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("body", "entry", "cause"),
    [
        ("pass", {"factory": "absent.py:make"}, "there is no file absent.py"),
        ("pass", {"factory": "absent.nets:make"}, "No module named 'absent'"),
        ("pass", {"factory": "nets.py:maek"}, "nets.py has no function named maek"),
        ("pass", {"file": "random.py"}, "another module is already named random"),
        ("pass", {"file": "nets.v2.py"}, "has a dot in its name"),
        ("return (", {}, "SyntaxError"),
        (
            "raise KeyError('HF_TOKEN')",
            {},
            "the factory nets.py:make raised KeyError: 'HF_TOKEN' (nets.py:11)",
        ),
        ("raise SystemExit(3)", {}, "raised SystemExit: 3"),
        ("raise ValueError('x' * 9999)", {}, "[...]"),
        ("return Net(), (x[:, :3],)", {}, "the model raised RuntimeError: mat1 and mat2"),
        ("return Net(), (x,), lambda: 1 / 0", {}, "reset() raised ZeroDivisionError"),
        ("return Net()", {}, "must return (model, inputs)"),
        ("return (x,), Net()", {}, "with an nn.Module first"),
        ("return Net(), x", {}, "One tensor goes in as (x,)"),
        ("return Net(), [x, x]", {}, "not Tensor"),
        ("return Net(), []", {}, "the list of inputs is empty"),
        ("return Net(), (x,), 1", {}, "the third item must be a function"),
        ("return Net().to('meta'), (x.to('meta'),)", {}, "was given cpu but built its model on meta"),
        ("return Net(lambda y: None), (x,)", {}, "nothing that can be checked"),
        (
            "return Net(lambda y: {'y': y}), (x,)",
            {"outputs": ["loss"]},
            "names 'loss', but the model returns y",
        ),
        ("return Net(), (x,)", {"step": "train"}, "needs a scalar result"),
        ("return Net(lambda y: (y, None)), (x,)", {"step": "train"}, "may lack labels"),
        ("return Net(lambda y: (y.sum(), y.mean())), (x,)", {"step": "train"}, "could be output 0 or 1"),
        ("return Net(torch.sum).requires_grad_(False), (x,)", {"step": "train"}, "depends on no weight"),
        ("return Net(), (x,)", {"run": "cuda-graph"}, "needs a GPU"),
    ],
)
def test_a_mistake_gets_a_short_message_with_its_cause(body, entry, cause, load):
    with pytest.raises(CannotRun) as caught:
        load(body, **entry)
    assert cause in str(caught.value)
    assert len(str(caught.value)) < 750 and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("file", "factory"),
    [
        ("pack/nets.py", "pack.nets:make"),
        ("src/pack/nets.py", "pack.nets:make"),
        ("my models/nets.py", "./my models/nets.py:make"),
        ("models/nets.py", "models\\nets.py:make"),
        ("my-nets.py", "my-nets.py:make"),
    ],
)
def test_ways_to_name_a_factory(file, factory, load):
    assert load("return Net(), (x,)", file, factory=factory).model.in_features == 4


def test_a_file_in_a_package_can_import_its_neighbours(load, tmp_path):
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack" / "__init__.py").write_text("ROWS = 2\n")
    workload = load("from . import ROWS; return Net(), (x[:ROWS],)", "pack/nets.py")
    assert workload.step()[0].shape == (2, 2)


def test_inference_runs_each_input_in_eval_mode_with_the_same_weights_each_time(load):
    first, second = (load("return Net(), [(x,), {'x': x[:1]}]") for _ in range(2))
    outputs = first.outputs(first.step())
    assert {name: len(y) for name, y in outputs.items()} == {"output (inputs 0)": 3, "output (inputs 1)": 1}
    assert not first.model.training and not any(y.requires_grad for y in outputs.values())
    assert_close(second.outputs(second.step()), outputs, rtol=0, atol=0)


def test_reset_runs_before_a_step_and_not_in_it(load):
    workload = load("return Net(lambda y: x.add_(1).clone()), (x,), x.zero_")
    assert workload.step()[0].max() == 2
    workload.reset()
    assert workload.step()[0].max() == 1


def test_outputs_choose_what_is_read(load):
    workload = load("return Net(lambda y: {'loss': y.sum(), 'logits': y}), (x,)", outputs=["loss"])
    assert list(workload.outputs(workload.step())) == ["loss"]


@pytest.mark.parametrize("finish", ["torch.sum", "lambda y: {'loss': y.sum()}"])
def test_a_train_step_gives_gradients_that_do_not_pile_up(finish, load):
    workload = load(f"return Net({finish}), (x.requires_grad_(),)", step="train")
    workload.reset()
    assert workload.inputs[0][0][0].grad is None
    assert_close(workload.outputs(workload.step())["gradient.weight"], torch.full((2, 4), 3.0))


def test_a_factory_may_call_apply(load, recwarn):
    load("import autokernel_ci; return autokernel_ci.apply(Net(), root='absent'), (x,)")
    assert not recwarn


def test_a_broadcast_dimension_counts_once():
    assert count_bytes({"a": torch.ones(1, 8).expand(100, 8), "b": [torch.ones(3).half(), 5]}) == 32 + 6


def classifier(device):
    config = hf.ViTConfig(**stock_models.ENCODER, image_size=16, patch_size=8, num_labels=5)
    return hf.ViTForImageClassification(config), None


def save(factory, folder: Path, weights=True):
    model, _ = factory("cpu")
    model.save_pretrained(folder / "saved")
    if not weights:
        (folder / "saved" / "model.safetensors").unlink()
    return model


@pytest.mark.parametrize("weights", ["pretrained", "random"])
@pytest.mark.parametrize("step", ["inference", "train"])
@pytest.mark.parametrize(
    ("factory", "logits"),
    [(stock_models.llama, (2, 6, 300)), (stock_models.t5, (2, 6, 300)), (classifier, (2, 5))],
)
def test_a_hugging_face_folder_needs_no_code(factory, logits, step, weights, load, tmp_path):
    saved = save(factory, tmp_path, weights == "pretrained")
    workload = load(model="saved", batch=2, length=6, step=step, weights=weights)
    outputs = workload.outputs(workload.step())
    assert type(workload.model) is type(saved)
    assert outputs["logits"].shape == logits
    assert workload.model.training == ("loss" in outputs) == (step == "train")
    same = torch.equal(next(workload.model.parameters()), next(saved.parameters()))
    assert same == (weights == "pretrained")


def test_a_bare_config_gives_the_base_model_in_the_chosen_dtype(load, tmp_path):
    hf.BertConfig(**stock_models.ENCODER, vocab_size=9, max_position_embeddings=12).save_pretrained(
        tmp_path / "b"
    )
    workload = load(model="./b", weights="random", dtype="bfloat16")
    hidden = workload.outputs(workload.step())["last_hidden_state"]
    assert (hidden.shape, hidden.dtype) == ((4, 12, 64), torch.bfloat16)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"model": "./absent"}, "there is no folder ./absent"),
        ({"model": "."}, "has no config.json"),
        ({"model": "saved"}, 'weights = "random"'),
        ({"model": "saved", "weights": "random", "length": 9999}, "takes at most 512 tokens"),
        ({"model": "saved", "weights": "random", "length": 4, "step": "train"}, "no head with a loss"),
    ],
)
def test_a_mistake_with_a_hugging_face_folder(entry, cause, load, tmp_path):
    save(stock_models.bert, tmp_path, weights=False)
    with pytest.raises(CannotRun) as caught:
        load(**entry)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("result", "outputs"),
    [("y, y.sum()", None), ("y.sum(), y, y.argmax()", None), ("y.mean(), y.sum()", ["1"])],
)
def test_a_train_step_finds_the_loss_in_a_tuple(result, outputs, load):
    workload = load(f"return Net(lambda y: ({result})), (x,)", step="train", outputs=outputs)
    assert_close(workload.model.bias.grad, torch.full((2,), 3.0))
