"""Ways of running a job. A way is a set of switches, written as in `nomask+whole+graph`."""

from autokernel_ci.project.runs import compiles, replays

OURS = "ours"
SWITCHES = {
    "eager": "nothing is changed",
    OURS: "autokernel_ci.apply, at Dynamo's default limit of recompiles",
    "whole": "torch.compile on the whole model",
    "blocks": "torch.compile on each repeated block, the head and the loss",
    "graph": "one CUDA graph for the whole step",
    "nomask": "attention gets no mask, as with FlashAttention",
    "flex": "flex_attention",
    "cudnn": "attention without PyTorch's memory-efficient backend",
    "static": "generate gets a static cache of 1,024 tokens, and then compiles its decoding step",
    "fitted": "the static cache is no longer than the longest text",
    "nhwc": "weights and images are channels-last",
    "cd": "Inductor's coordinate descent tuning",
    "autotune": "Inductor's max-autotune",
    "liger": "all of Liger's patches",
    "flce": "Liger's fused head and loss alone",
    "fp8": "FP8 products in all large linear layers but the head",
    "head8": "FP8 in the head too",
}
_COMPILERS = ("whole", "blocks", "static", OURS)
_NEEDS_ONE_OF = {"fitted": ("static",), "head8": ("fp8",), "cd": _COMPILERS, "autotune": _COMPILERS}
_EXCLUSIVE = [("whole", "blocks"), ("nomask", "flex"), ("liger", "flce")]

# The free ways that are tried by default, beside eager.
FREE_WAYS = {
    "chat": "static cd+static static+fitted cd+static+fitted",
    "chat16": "static cd+static static+fitted cd+static+fitted",
    "embed": "blocks whole flex+blocks",
    "lora": "blocks nomask+blocks nomask+flce+blocks liger",
    "moe": "blocks nomask+blocks nomask+flce+blocks",
    "t5": "blocks whole+graph autotune+whole+graph flex+whole",
    "swin": "blocks whole cudnn+whole cudnn+whole+graph",
    "vae": "whole nhwc+whole nhwc+cd+whole",
    "dit": "blocks blocks+graph whole+graph",
    "gpt2": "blocks nomask+whole+graph nomask+autotune+whole+graph",
    "bert-base": "blocks nomask+whole+graph nomask+autotune+whole+graph",
    "llama-prefill": "blocks nomask+whole liger fp8+head8+blocks",
    "llama-train": "blocks nomask+whole flce+blocks liger",
    "llama-decode": "whole+graph cd+whole+graph autotune+whole+graph liger+graph",
}
_FOR_ANY_OTHER = "whole blocks autotune+whole liger"


def switches(way: str) -> frozenset[str]:
    """Raises ValueError for a way that makes no sense."""
    names = frozenset(way.split("+"))
    if unknown := names - SWITCHES.keys():
        raise ValueError(f"{way}: there is no switch {min(unknown)!r}, only {', '.join(SWITCHES)}")
    for name, needed in _NEEDS_ONE_OF.items():
        if name in names and names.isdisjoint(needed):
            raise ValueError(f"{way}: {name} does nothing without {' or '.join(needed)}")
    for first, second in _EXCLUSIVE:
        if {first, second} <= names:
            raise ValueError(f"{way}: choose either {first} or {second}")
    return names


def is_ours(way: str) -> bool:
    return OURS in switches(way)


def has_fewer_bits(way: str) -> bool:
    return "fp8" in switches(way)


def is_peer(way: str) -> bool:
    """Whether ours is held against it. A way that lowers the precision computes something else."""
    return not (is_ours(way) or has_fewer_bits(way))


def default_ways(job: str, run: str) -> list[str]:
    """Ours comes last, and runs as the job's config entry says."""
    ours = OURS + "+whole" * compiles(run) + "+graph" * replays(run)
    return ["eager", *FREE_WAYS.get(job, _FOR_ANY_OTHER).split(), ours]
