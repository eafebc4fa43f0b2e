"""Invented histories for the reports' tests. No figure here was measured."""

import random
from datetime import UTC, datetime, timedelta

from autokernel_ci.project.records import (
    Cost,
    Evidence,
    Experiment,
    Figures,
    Improvement,
    Night,
    RecipeChoice,
    RecipeImprovement,
    Roofline,
    SiteOutcome,
    SizeGain,
    Speedup,
    Unbinding,
    WorkloadOutcome,
)
from autokernel_ci.runtime.recipe import Part, Recipe

START = datetime(2026, 1, 5, 2, 17, tzinfo=UTC)
# Name, family, share, FLOPs, bytes, and microseconds before and after.
SITES = [
    ("LlamaMLP", "fused_mlp", 0.42, 6.2e11, 1.7e8, 1330, 1110),
    ("LlamaRMSNorm", "rmsnorm", 0.18, 6.7e7, 6.7e7, 266, 28),
    ("apply_rotary_pos_emb", "rotary_embedding", 0.11, 6.3e7, 8.5e7, 322, 37),
    ("Linear.lm_head", "matmul", 0.10, 3.3e12, 2.6e9, 5400, None),
    ("sdpa_attention_forward", "flash_attention", 0.06, 6.9e10, 8.4e7, 205, None),
    ("Embedding", None, 0.001, 0, 6.7e7, 40, None),
]


def speedup(before, after):
    ratio = before / after
    return Speedup(
        ratio=ratio, low=ratio - 0.01, high=ratio + 0.01, before_us=before, after_us=after, pairs=40
    )


def improvement(**changes):
    fields = {
        "site": "rmsnorm",
        "target": "llama.RMSNorm",
        "family": "rmsnorm",
        "backend": "triton",
        "values": {"num_warps": 8},
        "workload": "prefill",
        "run": "eager",
        "device": "h100",
        "device_name": "NVIDIA H100",
        "versions": {"torch": "2.11.0"},
        "share": 0.17,
        "calls": 33,
        "bound": "memory",
        "cases": ["x: bfloat16[4, 2048, 2048]"],
        "guard": ["the last dimension is 2048"],
        "roofline": Roofline(flops=6.7e7, bytes=6.7e7, peak_flops=668e12, peak_bytes=3.02e12),
        "site_speedup": speedup(260, 26),
        "model_speedup": speedup(51_200, 43_500),
        "compile_speedup": speedup(51_200, 45_300),
        "error": 0.0031,
        "original_error": 0.0042,
        "stop_reason": "near the ceiling",
        "notes": ["Another process used the card."],
        "experiments": experiments(),
    }
    return Improvement(**fields).model_copy(update=changes)


def bundle(*sites, **changes):
    """The members of a bundle, which all carry its whole-model figures."""
    return [improvement(site=site, bundle=list(sites), **changes) for site in sites]


def recipe_choice(*options, workload="prefill", device="h100", owner="Block", **changes):
    recipe = Recipe(workload, device, "inference", (Part(owner, "layers.*", (1024,)),), frozenset(options))
    tried = {"compiled whole": "31.0 ms", "compiled by block": "25.6 ms"}
    return RecipeChoice(**{"text": recipe.dumps(), "first_step_seconds": 64, "tried": tried} | changes)


def evidence(today, free, after):
    """A step has two short inputs, which take an eighth of it each, and a long one."""

    def row(size, count, share):
        over_free = free and speedup(free * share, after * share)
        over_today = speedup(today * share, after * share)
        return SizeGain(size=size, count=count, over_today=over_today, over_free=over_free)

    sizes = [row("int64[1, 128]", 2, 0.125), row("int64[4, 2048]", 1, 0.75)]
    return Evidence(step=row("", 1, 1), sizes=sizes, free_way="compiled by block" if free else "")


def recipe_gain(*options, after=25_600, **changes):
    """A recipe that takes a step from 51,200 µs to `after`."""
    shared = improvement().model_dump(include=set(RecipeImprovement.model_fields) - {"kind"})
    own = {
        "site": "prefill.recipe",
        "model_speedup": speedup(51_200, after),
        "evidence": evidence(51_200, after, after),
        "recipe": recipe_choice(*options),
    }
    return RecipeImprovement(**shared | own).model_copy(update=changes)


def on_recipe(*options, after=20_480, is_merged=False):
    """The fields of a kernel that takes a step from that recipe's 25,600 µs to `after`."""
    return {
        "model_speedup": speedup(25_600, after),
        "evidence": evidence(25_600 if is_merged else 51_200, 25_600, after),
        "recipe": recipe_choice(*options, is_merged=is_merged),
        "compile_speedup": None,
    }


def search(count, before=260.0, after=26.0, floor=22.2):
    """The original, then candidates that close in on `after`, with some that fail."""
    chance, best = random.Random(count), before
    first = {"experiment": 0, "tag": "baseline", "description": "the original", "correctness": "PASS"}
    rows = [
        Experiment(
            **first, kernel_type="", latency_us=before, speedup_vs_pytorch=1, pct_peak=100 * floor / before
        )
    ]
    for number in range(1, count + 1):
        text = f"triton: BLOCK={chance.choice([256, 1024, 2048])}, num_warps={chance.choice([2, 4, 8])}"
        row = {"experiment": number, "tag": "explore", "kernel_type": "", "description": text}
        if chance.random() < 0.15:
            rows.append(Experiment(**row, correctness="FAIL", reason="3.1e-01 from the reference"))
            continue
        time = after * (1 + (1.2 - number / count) * chance.random() ** 0.7)
        kept = time < best / 1.02
        best = time if kept else best
        timed = {"latency_us": time, "speedup_vs_pytorch": before / time, "pct_peak": 100 * floor / time}
        reason = "faster than the best so far" if kept else "no faster than the best so far"
        rows.append(Experiment(**row, **timed, correctness="PASS", kept=kept, reason=reason))
    return rows


def night(day=0, device="h100", **changes):
    """Kernels are found on days 0, 9 and 18, and merged three days later. Torch changes every 130 days."""
    chance, sites, gains = random.Random(day), [], []
    original = 51_200 * (1 - 0.02 * (day // 130)) * chance.gauss(1, 0.004)
    step, name = original, f"NVIDIA {device.upper()}"
    for index, (site, family, share, flops, traffic, before, after) in enumerate(SITES):
        found, turn = after and day >= 9 * index, share > 0.05 and (day + index) % 3 != 2
        roofline = Roofline(flops=flops, bytes=traffic, peak_flops=668e12, peak_bytes=3.02e12)
        tokens = chance.randrange(200_000, 900_000)
        cost = Cost(agent="claude", minutes=9, model="opus", input_tokens=tokens, dollars=tokens / 4e5)
        saved = original * share * (1 - after / before) if found else 0
        if found and day == 9 * index:
            timed = {"model_speedup": speedup(step, step - saved), "site_speedup": speedup(before, after)}
            place = {"site": f"prefill.{site}", "device": device, "device_name": name}
            gains.append(improvement(**place, **timed, experiments=[]))
        step -= saved if day >= 9 * index + 3 else 0
        sites.append(
            SiteOutcome(
                id=f"prefill.{site}",
                family=family,
                share=share,
                outcome=f"{before / after:.2f}× at the site" if found else "nothing beat the original",
                roofline=roofline,
                original_us=before,
                best_us=after if found else None,
                experiments=chance.randrange(5, 40) if turn else 0,
                cost=cost if turn else None,
            )
        )
    figures = Figures(
        run="eager",
        inputs="input_ids: int64[4, 2048]",
        step_us=step,
        noise=chance.uniform(0.003, 0.012),
        original_us=original,
        peak_mb=5210 - 380 * (day >= 12),
    )
    together = gains[0].model_speedup if gains else None
    return Night(
        started=START + timedelta(days=day),
        commit=f"{chance.getrandbits(160):040x}",
        device=device,
        device_name=name,
        versions={"python": "3.12.3", "torch": f"2.{11 + day // 130}.0", "triton": "3.6.0"},
        workloads=[WorkloadOutcome(name="prefill", figures=figures, together=together, sites=sites)],
        improvements=gains,
    ).model_copy(update=changes)


def night_saying(text, copies=1):
    """A night with `text` in every field that takes free text."""
    plain = night()
    workload = plain.workloads[0]
    sites = [site.model_copy(update={"outcome": text, "family": text}) for site in workload.sites]
    figures = workload.figures.model_copy(update={"run": text, "inputs": text})
    changes = {"sites": sites * copies, "figures": figures, "drift": [text] * copies}
    words = dict.fromkeys(("target", "backend", "workload", "run", "device_name", "stop_reason"), text)
    return night(
        commit=text,
        device_name=text,
        versions={text: text},
        workloads=[workload.model_copy(update=changes)] * copies,
        improvements=[plain.improvements[0].model_copy(update=words)] * copies,
        unbindings=[Unbinding(site="prefill.LlamaMLP", reason=text)] * copies,
        obsolete={text: text},
        notes=[text] * copies,
        failures=[text] * copies,
    )


def experiments(count=3, text="8 warps"):
    return [
        Experiment(
            experiment=number,
            tag="search",
            kernel_type="rmsnorm",
            correctness="PASS",
            latency_us=260 / (1 + number),
            speedup_vs_pytorch=1 + number,
            description=text,
            reason=text,
            kept=number == 1,
        )
        for number in range(count)
    ]
