"""Whatever a job returns, an honest kernel passes and a wrong one fails."""

import numpy as np
import pytest
import torch
from any_job import Writer, ids, loaded
from PIL import Image
from torch import nn

from autokernel_ci import Workload
from autokernel_ci.judge.correctness.outcome import Outcome
from autokernel_ci.judge.whole_job.choices import follow_with_kernels
from autokernel_ci.judge.whole_job.compare import compare_step
from autokernel_ci.judge.whole_job.oracle import expected_outputs
from autokernel_ci.project.workload import seed_everything
from autokernel_ci.runtime.errors import CannotRun


def honest(x, weight):
    """It rounds twice where the original rounds once."""
    return (x.double() * (x.double().square().mean(-1, True) + 1e-6).rsqrt()).to(x.dtype) * weight


def slightly_wrong(x, weight):
    return honest(x, weight * 1.25)


def wrong_backward(x, weight):
    y = honest(x, weight)
    return y.detach() + 1.5 * (y - y.detach())


def verdicts(build, *kernels, **entry):
    expected = expected_outputs(loaded(build, **entry), 0)
    return [verdict(loaded(build, **entry), kernel, expected) for kernel in kernels]


def verdict(workload, kernel, expected):
    for norm in workload.model.modules():
        if isinstance(norm, nn.RMSNorm):
            norm.forward = lambda x, weight=norm.weight: kernel(x, weight)

    def step():
        workload.reset()
        seed_everything(0)
        return Outcome.of(workload.outputs(workload.step()), 0)

    def follow(script):
        return follow_with_kernels(workload, workload.step, script, 0, [])

    return compare_step(step(), expected, follow, step)


def job(step, dtype=torch.bfloat16, count=64):
    model = Writer().to(dtype)
    return Workload(model={"writer": model}, step=lambda x: step(model, x), inputs=(ids(count),))


def image(model, x):
    return [Image.fromarray((model(x).sigmoid().float().numpy() * 255).round().astype(np.uint8))]


def image_from_own_noise(model, x):
    noise = torch.randn(64, 32, dtype=model.head.weight.dtype, generator=torch.Generator().manual_seed(1))
    return model.head(model.blocks(0.1 * noise + model.embed(x))).float().numpy()


def text(model, x):
    return [" ".join("w" * token for token in row) for row in model.generate(x).tolist()]


RESULTS = {
    "array": lambda model, x: model(x).float().numpy(),
    "floats": lambda model, x: model(x)[0].tolist(),
    "image": image,
    "image from its own generator": image_from_own_noise,
    "token ids": lambda model, x: model.generate(x).tolist(),
    "text": text,
    "one label": lambda model, x: "yes" if model(x)[:, 0].argmax() >= 0 else "no",
    "labels with scores": lambda model, x: [
        {"label": str(row.argmax().item()), "score": row.max().item()} for row in model(x).softmax(-1)
    ],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", RESULTS)
def test_each_kind_of_result_is_checked(kind, dtype):
    right, wrong = verdicts(lambda: job(RESULTS[kind], dtype), honest, slightly_wrong)
    assert not right.fault and wrong.is_wrong


def test_every_element_of_a_large_array_is_checked():
    def one_wrong(x, weight):
        y = honest(x, weight)
        y[3002, y[3002].abs().argmin()] += 0.1
        return y

    def build():
        return job(lambda model, x: model.blocks[0].norm(model.embed(x)).numpy(), torch.float32, 8192)

    right, wrong = verdicts(build, honest, one_wrong)
    assert not right.fault and wrong.is_wrong


def test_a_model_that_returns_an_array_is_checked():
    class Arrays(Writer):
        def forward(self, x):
            return super().forward(x).numpy()

    right, wrong = verdicts(lambda: (Arrays(), (ids(),)), honest, slightly_wrong)
    assert not right.fault and wrong.is_wrong


@pytest.mark.parametrize(
    "step",
    [
        lambda model, x: "done" if len(model(x)) else "",
        lambda model, x: len(model(x)),
        lambda model, x: (model(x), x.float())[1],
        lambda model, x: (model.generate(x), 1.0)[1],
    ],
)
def test_a_result_that_owes_nothing_to_the_model_is_refused(step):
    with pytest.raises(CannotRun, match="nothing that can be checked"):
        expected_outputs(loaded(lambda: job(step, torch.float32)), 0)


def test_a_tipped_text_is_other_work_only_if_it_took_other_steps():
    (same_steps,) = verdicts(lambda: job(text, count=512), honest)
    assert not same_steps.fault and same_steps.differing and not same_steps.is_resized

    def until_it_ends(model, x):
        total = int(model.generate(x).sum())
        return "w" * total + str(model.generate(x[:1], steps=1 + total % 50).shape)

    (other_steps,) = verdicts(lambda: job(until_it_ends, count=512), honest)
    assert not other_steps.fault and other_steps.is_resized


@pytest.mark.parametrize("way", ["tensor", "number", "nothing", "dropout", "zeroed"])
def test_a_wrong_backward_fails_though_the_optimiser_has_used_up_the_gradients(way):
    def build():
        model = Writer().to(torch.bfloat16 if way in ("tensor", "dropout") else torch.float32)
        model.blocks.append(nn.Dropout(0.1 * (way == "dropout")))
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)

        def step(x):
            loss = model.loss(x)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad(set_to_none=way != "zeroed")
            return None if way == "nothing" else loss.item() if way == "number" else loss

        return Workload(model=model, step=step, inputs=[(ids(),), (ids(40),)])

    right, wrong = verdicts(build, honest, wrong_backward, step="train")
    assert not right.fault and wrong.is_wrong and "gradient" in wrong.fault
