"""Which recipes a job gets to try, and which one a night goes on with."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from recipe_helpers import Net, recipe_for, write_recipe

from autokernel_ci.nightly import recipe_step
from autokernel_ci.nightly.recipe_step import RecipeStep
from autokernel_ci.nightly.review import Review
from autokernel_ci.project.config import Config, Project, WorkloadConfig
from autokernel_ci.project.plans import RecipePlan
from autokernel_ci.project.records import RecipeChoice
from autokernel_ci.project.under_recipe import merged_recipe, under_recipe
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.recipe import parse_recipe
from autokernel_ci.search.recipes.choice import _without_small_leads, handicap
from autokernel_ci.search.recipes.race import Entrant
from autokernel_ci.search.recipes.structure import find_structure
from autokernel_ci.search.recipes.ways import combined, first_ways, toggled

IDS = torch.randint(3, 50, (2, 6))


def loaded(model, kwargs, call=None, **config):
    config = WorkloadConfig(factory="w.py:w", **config)
    return LoadedWorkload("w", config, torch.device("cpu"), model, [((), kwargs)], None, call)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 50}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes)).eval()


def test_training_compiles_the_blocks_what_runs_beside_them_and_the_loss():
    workload = loaded(llama(), {"input_ids": IDS, "labels": IDS}, step="train")
    (way,) = first_ways(workload, find_structure(workload))
    assert list(map(str, way.parts)) == [
        *("each LlamaDecoderLayer", "LlamaRMSNorm", "LlamaRotaryEmbedding"),
        "the loss of LlamaForCausalLM",
    ]


def test_only_the_whole_model_drops_outputs():
    workload = loaded(llama(), {"input_ids": IDS, "labels": IDS}, outputs=["loss"])
    blocks, whole = first_ways(workload, find_structure(workload))
    assert (blocks.outputs, whole.outputs, whole.parts[0].path) == (None, ("loss",), "")


@pytest.mark.parametrize(
    ("first_key", "config", "unread"),
    [(0, {}, [False, True]), (0, {"unread-padding": True}, [True]), (1, {}, []), (0, {"step": "train"}, [])],
)
def test_padding_is_skipped_only_where_inference_has_some(first_key, config, unread):
    mask = torch.ones_like(IDS).index_fill(1, torch.tensor(0), first_key)
    workload = loaded(llama(), {"input_ids": IDS, "attention_mask": mask, "labels": IDS}, **config)
    ways = [way for way in first_ways(workload, find_structure(workload)) if not way.is_free_way]
    assert [parse_recipe(way.dumps()).unread_padding for way in ways] == unread


def test_the_declaration_hides_only_padded_positions_from_the_judge():
    mask = torch.tensor([[1, 1, 0], [1, 0, 0]])
    result = {"hidden": torch.ones(2, 3, 4), "keys": torch.ones(2, 5, 3, 4), "pooled": torch.ones(2, 4)}

    def sums(inputs, **config):
        return [x.sum() for x in loaded(Net(), inputs, **config).outputs([result, {}]).values()]

    declared = {"unread-padding": True}
    assert sums({"token_type_ids": 0 * mask, "attention_mask": mask}, **declared) == [12, 60, 8]
    assert sums({"key_padding_mask": mask}, **declared) == [24, 120, 8]
    assert sums({"attention_mask": mask}) == sums({"token_type_ids": mask}, **declared) == [24, 120, 8]


@pytest.mark.parametrize(
    ("today_us", "free_us", "is_known", "stays"),
    [(200, 111, False, True), (200, 105, False, False), (105, 200, False, False), (100, 105, True, True)],
)
def test_a_new_way_that_skips_padding_must_lead_all_others_by_a_tenth(today_us, free_us, is_known, stays):
    free = Entrant(recipe_for(Net(), ""), times=[free_us])
    skipping = Entrant(recipe_for(Net(), "", ["skip-padding"]), times=[100], is_known=is_known)
    assert _without_small_leads([skipping, free], Entrant(None, times=[today_us])) == [skipping] * stays + [
        free
    ]


def test_generate_gets_a_static_cache_and_is_profiled_by_one_token():
    model = llama()
    workload = loaded(model, {"input_ids": IDS, "max_new_tokens": 600, "max_time": 0.05}, model.generate)
    (way,) = first_ways(workload, find_structure(workload))
    assert way.static_cache == 4 * (6 + 600 - 1)
    workload.call = lambda **kwargs: model.generate(**kwargs | {"max_time": None})
    token = under_recipe(workload, way)
    logits = [(token.reset(), token.step()[0].logits)[1] for _ in range(2)]
    assert logits[0].shape == (2, 1, 50) and torch.equal(*logits)
    assert token.config.run == "compile" and type(model) is transformers.LlamaForCausalLM


def test_the_options_that_gained_alone_are_tried_together():
    plain = recipe_for(Net(), "", ["cuda-graphs"])
    gains = {"cuda-graphs": 90, "max-autotune": 95, "channels-last": 99.9, "coordinate-descent": 120}
    times = {plain: 100} | {toggled(plain, [option]): us for option, us in gains.items()}
    assert combined(times, [plain], 1.005).options == {"max-autotune"}
    del times[toggled(plain, ["max-autotune"])]
    assert combined(times, [plain], 1.005) is None


@pytest.mark.parametrize(
    ("graphs_us", "is_plain_known", "has_graphs"),
    [(101.5, False, True), (103, False, False), (100.5, True, False), (97, True, True)],
)
def test_cuda_graphs_win_a_tie_unless_the_other_way_is_proposed_already(
    graphs_us, is_plain_known, has_graphs
):
    plain = recipe_for(Net(), "")
    times = {plain: 100, toggled(plain, ["cuda-graphs"]): graphs_us}
    best = min(times, key=lambda way: times[way] * handicap(way, plain if is_plain_known else None))
    assert ("cuda-graphs" in best.options) == has_graphs


@pytest.mark.parametrize(
    ("review", "is_merged", "in_force", "why"),
    [
        (Review(), False, "new", ""),
        (Review(), True, "new", ""),
        (Review(blocked={"w.recipe": "a person closed it"}), False, None, "a person closed it"),
        (Review(blocked={"w.recipe": "a person closed it"}), True, "merged", "a person closed it"),
        (Review(room=0), False, None, "there is no room for another pull request (max-open = 3)"),
        (Review(room=0, open={"w.recipe": None}), False, "new", ""),
    ],
)
def test_kernels_go_on_top_of_the_best_way_unless_it_cannot_be_proposed(
    tmp_path, monkeypatch, review, is_merged, in_force, why
):
    workload = loaded(Net(), {})
    recipes = {"merged": recipe_for(workload.model, "blocks.*")}
    recipes["new"] = replace(recipes["merged"], options=frozenset({"drop-masks"}))
    if is_merged:
        write_recipe(tmp_path, recipes["merged"])
    text = recipes["new"].dumps()
    found = RecipePlan(is_searched=True, best_free=text), RecipeChoice(text=text)
    monkeypatch.setattr(recipe_step, "choose_recipe", lambda *_: found)
    step = RecipeStep(Project(tmp_path, Config()), now := time.monotonic(), now + 600)
    plan = step.plan(SimpleNamespace(), workload, review)
    assert (plan.in_force and plan.in_force.text) == (in_force and recipes[in_force].dumps())
    assert (plan.is_new, plan.skipped, plan.best_free) == (in_force == "new", why, text)


@pytest.mark.parametrize(
    ("compares", "seconds", "searches"), [(True, 600, True), (False, 600, False), (True, 54, False)]
)
def test_a_search_needs_compare_compile_and_time(tmp_path, compares, seconds, searches):
    project = Project(tmp_path, Config.model_validate({"compare-compile": compares}))
    assert RecipeStep(project, 0, seconds).searches == searches


@pytest.mark.parametrize("is_merged", [True, False])
def test_a_model_has_one_recipe_for_each_kind_of_call(tmp_path, monkeypatch, is_merged):
    workload = loaded(Net(), {})
    own, other = recipe_for(workload.model, ""), replace(recipe_for(workload.model, "blocks.*"), workload="a")
    found = RecipePlan(is_searched=True, best_free=own.dumps()), RecipeChoice(text=own.dumps())
    monkeypatch.setattr(recipe_step, "choose_recipe", lambda *_: found)
    if is_merged:
        write_recipe(tmp_path, other)
    judge = SimpleNamespace(staged=lambda recipe: write_recipe(tmp_path / "staged", recipe))
    plan = RecipeStep(Project(tmp_path, Config()), 0, 600, [other] * (not is_merged)).plan(
        judge, workload, Review()
    )
    assert plan.skipped == "the recipe of a takes the same calls of the same model" and not plan.is_new
    assert (plan.in_force and parse_recipe(plan.in_force.text).digest) == (
        other.digest if is_merged else None
    )


def test_a_merged_recipe_for_generate_does_not_count_once_the_job_uses_beams(tmp_path):
    model = llama()
    write_recipe(tmp_path, recipe := recipe_for(model, "", static_cache=100))
    for beams, expected in (1, recipe), (2, None):
        workload = loaded(
            model,
            {"input_ids": IDS, "max_new_tokens": 3, "num_beams": beams},
            lambda **kwargs: model.generate(**kwargs),
        )
        assert merged_recipe(Project(tmp_path, Config()), workload) == expected
