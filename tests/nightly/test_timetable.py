"""How a workload's time is divided, once the race of recipes has had its part."""

from types import SimpleNamespace as Fake

import pytest
import torch

from autokernel_ci.nightly.timetable import search_deadlines
from autokernel_ci.project.plans import RecipePlan
from autokernel_ci.project.records import RecipeChoice


def survey(recipe_seconds, first_step_seconds):
    return Fake(
        name="job",
        project=Fake(config=Fake(workloads={"job": Fake(run="eager")})),
        profile=Fake(step_us=5000),
        pool=Fake(device=torch.device("cuda")),
        scheduler=Fake(replaced=set()),
        recipes=RecipePlan(in_force=RecipeChoice(text="", first_step_seconds=first_step_seconds)),
        load_seconds=5,
        recipe_seconds=recipe_seconds,
    )


@pytest.mark.parametrize("recipe_seconds", [0, 120, 170])
def test_kernels_get_almost_half_of_what_the_recipes_left(recipe_seconds):
    search_by, confirm_by = search_deadlines(survey(recipe_seconds, 30), 8, 0, 420)
    assert search_by - recipe_seconds > 0.45 * (420 - recipe_seconds)
    assert search_by < confirm_by < 420 - 30


def test_a_recipe_that_is_slow_to_compile_keeps_the_time_to_prove_it():
    search_by, confirm_by = search_deadlines(survey(200, 150), 8, 0, 420)
    assert search_by < confirm_by < 420 - 150
