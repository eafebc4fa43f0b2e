"""What a model may still spend, in tokens and in dollars, at this site and tonight."""

import math
from dataclasses import dataclass

from autokernel_ci.project.config import Config, Prices
from autokernel_ci.project.records import Cost
from autokernel_ci.search.loop import Stop

MIN_REPLY = 2048  # tokens; with fewer, a reply cannot hold a kernel


class NightSpent(Stop):
    """The budget that ended this turn is the one that later turns would draw on."""


@dataclass(frozen=True)
class Tokens:
    uncached: int = 0
    cache_write: int = 0
    cache_read: int = 0
    output: int = 0

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(
            self.uncached + other.uncached,
            self.cache_write + other.cache_write,
            self.cache_read + other.cache_read,
            self.output + other.output,
        )

    @property
    def input(self) -> int:
        return self.uncached + self.cache_write + self.cache_read

    @property
    def total(self) -> int:
        return self.input + self.output

    def dollars(self, prices: Prices) -> float:
        write = 1.25 * prices.input if prices.cache_write is None else prices.cache_write
        read = 0.1 * prices.input if prices.cache_read is None else prices.cache_read
        cached = self.cache_write * write + self.cache_read * read
        return (self.uncached * prices.input + cached + self.output * prices.output) / 1e6


class Budget:
    """One serves a whole night."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._site = self._night = Tokens()

    def begin_site(self) -> None:
        self._site = Tokens()

    def charge(self, tokens: Tokens) -> None:
        self._site += tokens
        self._night += tokens

    def site_cost(self, cost: Cost) -> Cost:
        prices = self._config.prices
        return cost.model_copy(
            update={
                "model": self._config.claude_model,
                "input_tokens": self._site.input,
                "output_tokens": self._site.output,
                "dollars": self._site.dollars(prices) if prices else None,
            }
        )

    def allowance(self, prompt: int, most: int) -> tuple[int, Stop | None]:
        """The longest reply that passes no budget, and the budget that makes it less than `most`, if any.

        `prompt` is an upper bound in tokens. Raises Stop if no useful reply is affordable.
        """
        config, prices = self._config, self._config.prices
        rooms: list[tuple[float, Stop | None]] = [(most, None)]
        for scope, kind_of_stop, spent, tokens, dollars in (
            ("night", NightSpent, self._night, config.night_tokens, config.night_dollars),
            ("site", Stop, self._site, config.site_tokens, config.site_dollars),
        ):
            detail = f"{spent.total:,} used, and {scope}-tokens = {tokens} has no room for another reply"
            rooms.append((tokens - spent.total - prompt, kind_of_stop("tokens", detail)))
            if prices and dollars:
                # The cache may have expired, so the whole prompt is priced at its dearest.
                kinds = (Tokens(uncached=prompt), Tokens(cache_write=prompt), Tokens(cache_read=prompt))
                left = dollars - max((spent + kind).dollars(prices) for kind in kinds)
                room = 1e6 * left / prices.output if prices.output else math.copysign(most, left)
                used = f"${spent.dollars(prices):.2f} used"
                detail = f"{used}, and {scope}-dollars = {dollars:g} has no room for another reply"
                rooms.append((room, kind_of_stop("money", detail)))
        room, limit = min(rooms, key=lambda pair: pair[0])
        if limit and room < MIN_REPLY:
            raise limit
        return int(room), limit
