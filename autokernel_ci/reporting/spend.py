"""What nights spent on their searches."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from autokernel_ci.project.formatting import count, dollars
from autokernel_ci.project.records import Night


@dataclass(frozen=True)
class Spend:
    experiments: int
    minutes: float
    tokens: int
    dollars: float | None  # None if nothing had a price
    unpriced_tokens: int

    @classmethod
    def of(cls, nights: Iterable[Night]) -> Self:
        sites = [site for night in nights for workload in night.workloads for site in workload.sites]
        costs = [site.cost for site in sites if site.cost]
        priced = [cost.dollars for cost in costs if cost.dollars is not None]
        return cls(
            experiments=sum(site.experiments for site in sites),
            minutes=sum(cost.minutes for cost in costs),
            tokens=sum(cost.input_tokens + cost.output_tokens for cost in costs),
            dollars=sum(priced) if priced else None,
            unpriced_tokens=sum(c.input_tokens + c.output_tokens for c in costs if c.dollars is None),
        )

    @property
    def time(self) -> str:
        return f"{self.minutes:.1f} minutes" if self.minutes < 120 else f"{self.minutes / 60:,.1f} hours"

    def __str__(self) -> str:
        text = f"{count(self.experiments, 'experiment')} in {self.time} of search"
        if self.tokens:
            text += f", with {count(self.tokens, 'token')}"
        if self.dollars:
            text += f", or {dollars(self.dollars)} at the configured prices"
            text += f" ({count(self.unpriced_tokens, 'token')} had no price)" if self.unpriced_tokens else ""
        return text
