import random

import pytest

from autokernel_ci.project.config import Config
from autokernel_ci.project.records import Cost
from autokernel_ci.search.budget import MIN_REPLY, Budget, Tokens
from autokernel_ci.search.loop import Stop

PRICES = {"input": 4.0, "output": 20.0}


def budget(**settings):
    return Budget(Config.model_validate({key.replace("_", "-"): value for key, value in settings.items()}))


def cost(budget):
    return budget.site_cost(Cost(agent="claude"))


@pytest.mark.parametrize(
    ("prices", "dollars"),
    [
        (None, None),
        (PRICES, 4 + 2 * 5 + 10 * 0.4 + 20),
        (PRICES | {"cache-write": 8.0, "cache-read": 0.0}, 4 + 2 * 8 + 20),
    ],
)
def test_each_kind_of_token_has_its_price(prices, dollars):
    spent = budget(prices=prices)
    spent.charge(Tokens(uncached=10**6, cache_write=2 * 10**6, cache_read=10**7, output=10**6))
    assert (cost(spent).input_tokens, cost(spent).output_tokens) == (13 * 10**6, 10**6)
    assert cost(spent).dollars == pytest.approx(dollars)


def test_the_reply_is_cut_to_the_tightest_budget():
    assert budget().allowance(10_000, 64_000) == (64_000, None)
    room, limit = budget(site_tokens=30_000).allowance(10_000, 64_000)
    assert (room, limit.reason) == (20_000, "tokens")
    room, limit = budget(site_tokens=30_000, night_dollars=0.25, prices=PRICES).allowance(10_000, 64_000)
    assert (room, limit.reason) == (10_000, "money") and "night-dollars = 0.25" in str(limit)


def test_a_new_site_has_a_new_budget_and_the_night_does_not():
    spent = budget(site_tokens=50_000, night_tokens=70_000)
    spent.charge(Tokens(cache_read=45_000))
    with pytest.raises(Stop, match="tokens: 45,000 used, and site-tokens"):
        spent.allowance(5000 - MIN_REPLY + 1, 64_000)
    spent.begin_site()
    assert cost(spent).input_tokens == 0 and spent.allowance(5000, 64_000)[0] == 20_000
    with pytest.raises(Stop, match="night-tokens"):
        spent.allowance(24_000, 64_000)


def test_free_output_does_not_make_the_input_free():
    spent = budget(site_dollars=0.1, prices={"input": 4.0, "output": 0.0})
    assert spent.allowance(1000, 64_000) == (64_000, None)
    with pytest.raises(Stop, match="money"):
        spent.allowance(100_000, 64_000)


@pytest.mark.parametrize("seed", range(5))
def test_calls_that_take_all_that_they_are_allowed_pass_no_budget(seed):
    draw = random.Random(seed)
    tokens, dollars = draw.randrange(100_000, 900_000), draw.uniform(1, 9)
    spent = budget(site_tokens=tokens, site_dollars=dollars, prices=PRICES)
    with pytest.raises(Stop):
        while True:
            prompt = draw.randrange(1000, 40_000)
            kind = draw.choice(["uncached", "cache_write", "cache_read"])
            spent.charge(Tokens(**{kind: prompt}, output=spent.allowance(prompt, 64_000)[0]))
    assert 0 < cost(spent).input_tokens + cost(spent).output_tokens <= tokens
    assert cost(spent).dollars <= dollars
