"""Recipes in `transformers` models: `generate` with a static cache, and the compiled loss."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import transformers
from recipe_helpers import applied, recipe_for, taken, write_recipe

import autokernel_ci
from autokernel_ci.runtime.recipe import LOSS

pytestmark = pytest.mark.usefixtures("quick_compiler")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}


def llama():
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=97, initializer_range=0.5, **SIZES)
    return transformers.LlamaForCausalLM(config).eval()


def chat(root, device, *options, kind=llama):
    options += ("cuda-graphs",) * (device == "cuda")
    return applied(root, device, "", options, kind=kind, static_cache=300)


def prompt(device, rows, length, **more):
    ids = torch.randint(3, 97, (rows, length), device=device)
    mask = (torch.arange(length, device=device) >= torch.arange(rows, device=device)[:, None]).long()
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "max_new_tokens": 6,
        "min_new_tokens": 6,
        "pad_token_id": 0,
    } | more


def tokens(model, call):
    torch.manual_seed(0)
    result = model.generate(**call)
    return getattr(result, "sequences", result).tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_generate_gives_the_same_tokens_from_caches_that_it_reuses(tmp_path, device):
    ours, plain = chat(tmp_path, device)
    calls = [prompt(device, 2, 9), prompt(device, 2, 4, do_sample=True), prompt(device, 3, 140)]
    calls += [prompt(device, 1, 5, do_sample=True, num_return_sequences=2), prompt(device, 2, 7)]
    for call in calls:
        assert tokens(ours, call) == tokens(plain, call)
    assert taken(ours) == 5 * len(calls)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"num_beams": 2}, "neither plain greedy"),
        ({"return_dict_in_generate": True}, "hands the cache to the caller"),
        ({"use_cache": False}, "a cache of its own choice, or none"),
        ({"max_new_tokens": 400, "max_time": 0.0}, "a size is outside"),
    ],
)
def test_other_calls_of_generate_run_the_stock_code(tmp_path, more, cause):
    ours, plain = chat(tmp_path, "cpu")
    call = prompt("cpu", 2, 5, **more)
    assert tokens(ours, call) == tokens(plain, call)
    assert not taken(ours) and cause in autokernel_ci.explain(ours)


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def all_that_shows(model, call):
    """The tokens, what a streamer and a processor got, and the next random number."""
    streamer, seen = Streamer(), []
    processors = [lambda ids, scores: (seen.append(ids.clone()), scores)[1]]
    found = tokens(model, call | {"streamer": streamer, "logits_processor": processors})
    return found, streamer, [ids.tolist() for ids in seen], torch.rand(1, device=model.device).item()


@pytest.mark.parametrize("device", DEVICES)
def test_running_ahead_shows_in_nothing_but_one_needless_step(tmp_path, device):
    ours, plain = chat(tmp_path, device, "run-ahead")
    early = {"min_new_tokens": 0, "max_new_tokens": 40, "eos_token_id": list(range(30))}
    sampled = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01}
    own_rule = [lambda ids, scores, **more: torch.full((3,), ids.shape[1] >= 12, device=device)]
    for more, needless in [
        ({}, 0),
        ({"max_new_tokens": 1, "min_new_tokens": 1}, 0),
        (early, 1),
        (early | sampled | {"repetition_penalty": 1.3}, 1),
        ({"stopping_criteria": own_rule}, 1),
    ]:
        call, before = prompt(device, 3, 9, **more), taken(ours)
        assert (shown := all_that_shows(ours, call)) == all_that_shows(plain, call)
        assert taken(ours) - before == len(shown[2]) - 1 + needless


def test_a_hook_keeps_the_stock_loop_and_sees_no_needless_step(tmp_path):
    calls, call = [], prompt("cpu", 1, 5, min_new_tokens=0, eos_token_id=list(range(97)))
    ours, _ = chat(tmp_path, "cpu", "run-ahead")
    ours.register_forward_hook(lambda *_: calls.append(1))
    ours.generate(**call)
    assert len(calls) == 1 and "keeps its stock loop" in autokernel_ci.explain(ours)


def test_no_needless_step_runs_past_the_last_position_or_on_a_pad_that_is_no_token(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, n_positions=8, vocab_size=97)
    ours, plain = chat(tmp_path, "cpu", "run-ahead", kind=lambda: transformers.GPT2LMHeadModel(config).eval())
    at_once = {"min_new_tokens": 0, "eos_token_id": list(range(97))}
    call = prompt("cpu", 1, 8, **at_once)
    assert tokens(ours, call) == tokens(plain, call)
    call = at_once | {"inputs_embeds": torch.randn(1, 8, 16), "max_new_tokens": 5}
    assert tokens(ours, call) == tokens(plain, call)
    in_turn = [lambda ids, scores, **more: torch.tensor([True, ids.shape[1] > 4])]
    call = prompt("cpu", 2, 3, pad_token_id=500, stopping_criteria=in_turn)
    assert tokens(ours, call) == tokens(plain, call)


@pytest.mark.gpu
def test_running_ahead_waits_for_the_whole_device_as_often_for_many_tokens_as_for_few(tmp_path):
    ours, _ = chat(tmp_path, "cuda", "run-ahead")
    calls = [prompt("cuda", 2, 9, max_new_tokens=count, do_sample=True) for count in (20, 7, 20)]
    waits = []
    for call in calls:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                ours.generate(**call | {"min_new_tokens": call["max_new_tokens"]})
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchronizing" in str(each.message) for each in caught))
    assert 0 < waits[1] == waits[2]


def test_the_callers_cache_is_filled_and_kept(tmp_path):
    ours, plain = chat(tmp_path, "cpu")
    call, caches = prompt("cpu", 1, 5), [transformers.DynamicCache() for _ in range(2)]
    for model, cache in zip((ours, plain), caches, strict=True):
        model.generate(**call, past_key_values=cache)
    torch.testing.assert_close(*(cache.layers[0].keys for cache in caches))


@pytest.mark.parametrize("device", DEVICES)
def test_threads_generate_at_once(tmp_path, device):
    ours, plain = chat(tmp_path, device)
    calls = [prompt(device, 2, 4 + number) for number in range(9)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda call: ours.generate(**call).tolist(), calls))
    assert found == [tokens(plain, call) for call in calls] and taken(ours) == 5 * len(calls)


def test_the_loss_is_compiled_and_follows_its_setter(tmp_path):
    plain = llama().train()
    recipe = recipe_for(plain, "", step="train")
    write_recipe(tmp_path, replace(recipe, parts=(replace(recipe.parts[0], method=LOSS),)))
    ours, ids = autokernel_ci.apply(copy.deepcopy(plain), root=tmp_path), torch.randint(97, (2, 6))
    for function in None, lambda logits, **unused: logits.square().mean():
        for model in ours, plain:
            model.loss_function = function or model.loss_function
            model(input_ids=ids, labels=ids).loss.backward()
        torch.testing.assert_close(ours.lm_head.weight.grad, plain.lm_head.weight.grad)
    assert taken(ours) == 2


def test_a_model_that_is_not_made_for_a_static_cache_keeps_its_own(tmp_path):
    def neo():
        sizes = {"hidden_size": 16, "num_heads": 2, "num_layers": 1, "vocab_size": 97, "window_size": 4}
        config = transformers.GPTNeoConfig(attention_types=[[["local"], 1]], initializer_range=0.5, **sizes)
        return transformers.GPTNeoForCausalLM(config).eval()

    ours, plain = applied(tmp_path, "cpu", "", [], kind=neo, static_cache=300)
    call = prompt("cpu", 1, 20)
    assert tokens(ours, call) == tokens(plain, call) and "is not made for one" in autokernel_ci.explain(ours)


@pytest.mark.parametrize("is_lora", [True, False])
def test_lora_is_served_and_prompt_tuning_is_left_alone(tmp_path, is_lora):
    peft = pytest.importorskip("peft")
    kind, own = (
        (peft.LoraConfig, {"r": 2}) if is_lora else (peft.PromptTuningConfig, {"num_virtual_tokens": 3})
    )
    plain = peft.get_peft_model(llama(), kind(task_type="CAUSAL_LM", **own)).eval()
    write_recipe(tmp_path, recipe_for(plain.get_base_model(), "", static_cache=300))
    ours, call = autokernel_ci.apply(copy.deepcopy(plain), root=tmp_path), prompt("cpu", 1, 5)
    assert tokens(ours, call) == tokens(plain, call) and taken(ours) == 5 * is_lora
