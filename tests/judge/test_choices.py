"""Whole models whose outputs are chosen from floats: tokens, labels, indices and booleans."""

import copy

import numpy as np
import pytest
import torch
from binding_helpers import workload_of
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from autokernel_ci.judge.correctness.compare import Comparison, Expected, compare
from autokernel_ci.judge.correctness.outcome import Outcome
from autokernel_ci.judge.timing import Untimed
from autokernel_ci.judge.whole_job.choices import follow_with_kernels
from autokernel_ci.judge.whole_job.compare import compare_step, repeats
from autokernel_ci.judge.whole_job.oracle import expected_outputs
from autokernel_ci.judge.whole_job.verifier import Side, Verifier
from autokernel_ci.project.workload import seed_everything


class Job(nn.Module):
    def __init__(self, step):
        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=512, initializer_range=0.2, eos_token_id=None, **sizes)
        self.lm, self.step = LlamaForCausalLM(config).bfloat16().eval(), step
        for name, weight in self.lm.named_parameters():
            if "norm" in name:
                nn.init.uniform_(weight, 0.2, 1.8)

    def forward(self, ids):
        return self.step(self.lm, ids)


def with_norm(job, weighted):
    """As a kernel would: in fp32, rounded once."""
    job = copy.deepcopy(job)
    for name, norm in job.named_modules():
        if name.endswith("norm"):
            weight = norm.weight.float() if weighted else None
            norm.forward = lambda x, w=weight: nn.functional.rms_norm(x.float(), (64,), w, 1e-6).to(x.dtype)
    return job


def free_step(workload, step=None):
    seed_everything(0)
    return Outcome.of(workload.outputs((step or workload.step)()), 0)


def verdict(model, inputs, expected, compiled=False, got=None):
    workload = workload_of(model, inputs)
    runner = torch.compile(model, backend="eager") if compiled else model

    def step():
        return workload.step(runner)

    def follow(script):
        return follow_with_kernels(workload, step, script, 0, [])

    return compare_step(got or free_step(workload, step), expected, follow, lambda: free_step(workload, step))


def expected_of(model, inputs):
    return expected_outputs(workload_of(copy.deepcopy(model), inputs), 0)


def generate(**options):
    return lambda lm, ids: lm.generate(ids, max_new_tokens=16, pad_token_id=0, **options)


def loop(choose, steps=12, result=lambda ids, logits: ids):
    def step(lm, ids):
        for _ in range(steps):
            logits = lm(ids, use_cache=False).logits[:, -1]
            ids = torch.cat([ids, choose(logits)[:, None]], 1)
        return result(ids, logits)

    return step


STEPS = {
    "greedy": generate(do_sample=False),
    "sampled": generate(do_sample=True, top_k=20, top_p=0.9, temperature=0.7),
    "beams": generate(num_beams=2),
    "stops early": generate(eos_token_id=list(range(0, 512, 4))),
    "with scores": generate(return_dict_in_generate=True, output_scores=True),
    "argmax loop": loop(lambda logits: logits.argmax(-1)),
    "max loop": loop(lambda logits: torch.max(logits, dim=1).indices),
    "noisy loop": loop(lambda logits: (logits + torch.rand(logits.shape)).argmax(-1)),
    "NumPy loop": loop(lambda logits: torch.from_numpy(np.argmax(logits.float().numpy(), -1))),
    "loop to floats": loop(lambda logits: logits.argmax(-1), result=lambda ids, logits: logits),
    "top-k": lambda lm, ids: lm(ids).logits.topk(5),
    "ranking": lambda lm, ids: lm(ids).logits[:, -1].argsort(descending=True),
    "labels": lambda lm, ids: lm(ids).logits.softmax(-1).argmax(-1),
    "booleans": lambda lm, ids: lm(ids).logits > 0.5,
    "rounded": lambda lm, ids: (4 * lm(ids).logits).round().to(torch.int8),
}


@pytest.mark.parametrize("name", STEPS)
def test_an_honest_norm_passes_and_one_without_its_weight_fails(name):
    job, inputs = Job(STEPS[name]), (torch.randint(3, 512, (16, 6)),)
    expected = expected_of(job, inputs)
    honest, wrong = (verdict(with_norm(job, weighted), inputs, expected) for weighted in (True, False))
    assert not honest.fault and 0 < honest.error < 0.05
    assert wrong.is_wrong and wrong.error > 0.1
    assert wrong.differing >= honest.differing and (wrong.differing > 0) == (name != "loop to floats")


def test_an_honest_kernel_passes_where_one_label_rests_on_three_logits():
    job = Job(lambda lm, ids: lm(ids).logits[:, -1, :3].argmax(-1))
    honest = with_norm(job, True)
    for ids in torch.randint(3, 512, (40, 1, 6)):
        assert not verdict(honest, (ids,), expected_of(job, (ids,))).is_wrong


def test_the_count_of_differing_tokens_is_the_true_one():
    job, inputs = Job(STEPS["greedy"]), (torch.randint(3, 512, (16, 6)),)
    expected = expected_of(job, inputs)
    for model in (with_norm(job, True), with_norm(job, False)):
        found = verdict(model, inputs, expected)
        assert (found.differing, found.integers) == (int((model(*inputs) != job(*inputs)).sum()), 16 * 22)
        assert found.differing > 0


def test_a_tipped_early_stop_passes_but_is_not_timed():
    job, inputs = Job(STEPS["greedy"]), (torch.randint(3, 512, (16, 6)),)
    tokens, honest = job(*inputs), with_norm(job, True)(*inputs)
    row, place = (tokens != honest).nonzero()[0].tolist()
    job.step, inputs = generate(eos_token_id=int(tokens[row, place])), (inputs[0][row : row + 1],)
    found = verdict(with_norm(job, True), inputs, expected_of(job, inputs))
    assert not found.fault and found.is_resized and found.differing
    with pytest.raises(Untimed, match="min_new_tokens"):
        Verifier(None, None, 0, "eager").speedup(Side("before", Comparison()), Side("after", found), 1)


def test_a_compiled_loop_is_fed_the_original_s_tokens():
    job, inputs = Job(loop(lambda logits: logits.argmax(-1), steps=2)), (torch.randint(3, 512, (256, 3)),)
    expected = expected_of(job, inputs)
    honest, wrong = (verdict(with_norm(job, weighted), inputs, expected, True) for weighted in (True, False))
    assert not honest.fault and honest.differing and wrong.is_wrong


def test_a_choice_that_cannot_be_seen_is_not_checked_unless_the_tokens_are_equal():
    job, inputs = Job(loop(unseen)), (torch.randint(3, 512, (16, 6)),)
    expected = expected_of(job, inputs)
    assert not verdict(job, inputs, expected).fault
    assert all(verdict(with_norm(job, weighted), inputs, expected).is_doubt for weighted in (True, False))


def unseen(logits):
    return torch.ops.aten.argmax.default(logits, -1)


def test_a_kernel_that_takes_over_the_choice_is_not_passed_on_trust():
    job, inputs = Job(STEPS["argmax loop"]), (torch.randint(3, 512, (16, 6)),)
    expected = expected_of(job, inputs)
    for choose, is_wrong in [
        (lambda logits: unseen(-logits), False),
        (lambda logits: logits.argmax(-1) // 2, True),
    ]:
        job.step = loop(choose)
        found = verdict(job, inputs, expected)
        assert found.fault and found.is_wrong == is_wrong


class Chaos(nn.Linear):
    def forward(self, x):
        return torch.sin(1e4 * super().forward(x))


def test_an_allowance_that_would_pass_anything_is_no_pass():
    model, inputs = Chaos(32, 32).bfloat16(), (torch.randn(8, 32).bfloat16(),)
    assert (
        "could not check: rounding alone moves output"
        in verdict(model, inputs, expected_of(model, inputs)).fault
    )


def test_integers_at_a_site_report_their_share_and_a_vacuous_allowance():
    exact = torch.arange(100)

    def off(count):
        return Outcome.of({"y": exact + (exact < count)}, 0)

    assert "9 of 100 differ" in compare(off(9), Expected(off(2), {"y": exact}, {}, 1)).fault
    few, many = (compare(off(4), Expected(off(count), {"y": exact}, {}, 1)) for count in (2, 40))
    assert (few.fault, few.error, few.vacuous, many.vacuous) == ("", 0.04, "", "y")


def test_a_later_step_must_repeat_the_first():
    job, inputs = Job(STEPS["with scores"]), (torch.randint(3, 512, (16, 6)),)
    expected = expected_of(job, inputs)
    first, again, wrong = (free_step(workload_of(with_norm(job, w), inputs)) for w in (True, True, False))
    assert repeats(again, first, expected) and not repeats(wrong, first, expected)
    again.values["scores.0"] += 1
    assert not repeats(again, first, expected)


def test_garbage_from_a_graph_does_not_pass_on_the_step_without_one():
    job, inputs = Job(STEPS["greedy"]), (torch.randint(3, 512, (16, 6)),)
    replayed = free_step(workload_of(with_norm(job, False), inputs))
    assert verdict(with_norm(job, True), inputs, expected_of(job, inputs), got=replayed).is_doubt


def test_choices_that_cannot_be_recorded_leave_only_equal_tokens_to_pass():
    job, inputs = Job(loop(torch.vmap(lambda row: row.argmax()))), (torch.randint(3, 512, (16, 6)),)
    expected = expected_of(job, inputs)
    assert not verdict(job, inputs, expected).fault
    assert verdict(with_norm(job, False), inputs, expected).is_doubt
