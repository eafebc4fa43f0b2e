"""PTX made short enough to read, and led by what matters in it."""

import re
from collections import Counter
from collections.abc import Mapping

from autokernel_ci.judge.inspection.resources import short_name

MAX_CHARACTERS = 12_000
_MAX_KERNELS = 8
_NOISE = re.compile(r"\.(loc|file)\s|\$L__(tmp|func_begin|func_end)\d+:|[{}]$")
_OPCODE = re.compile(r"(?:^|[{;])\s*(?:@!?\S+\s+)?([a-z][\w.:]*)(?=[\s;])", re.MULTILINE)
_FEATURES = {
    "mma": r"w?mma\.(sync|sp|mma)",
    "wgmma": r"wgmma\.mma_async",
    "tcgen05 mma": r"tcgen05\.mma",
    "TMA copies": r"cp\.(reduce\.)?async\.bulk\.(?!commit|wait)",
    "cp.async": r"cp\.async\.c[ag]",
    "ldmatrix or stmatrix": r"(ld|st)matrix\.",
    "barriers": r"(bar|barrier)\.",
    "shuffles": r"shfl\.",
    "atomics": r"(atom|red)\.",
    "fp64": r"[\w.]*\.f64",
    "integer divisions": r"(div|rem)\.[su]",
}


def kernels_in(ptx: str) -> dict[str, str]:
    """Each entry function by name, without comments and debug lines."""
    found = {}
    for part in re.split(r"^(?=(?:\.\w+ +)?\.(?:entry|func)\b)|^\s*\.section\b", ptx, flags=re.MULTILINE):
        if entry := re.match(r"(?:\.\w+ +)?\.entry\s+([\w$]+)", part):
            lines = (" ".join(line.partition("//")[0].split()) for line in part.splitlines())
            found[entry[1]] = "\n".join(line for line in lines if line and not _NOISE.match(line))
    return found


def summary(name: str, code: str) -> str:
    opcodes = _OPCODE.findall(code)
    counts = {
        label: sum(bool(re.match(pattern, op)) for op in opcodes) for label, pattern in _FEATURES.items()
    }
    local = sum(map(int, re.findall(r"^\.local .*\[(\d+)\]", code, re.MULTILINE)))
    used = [f"{label} {count}" for label, count in counts.items() if count]
    if not counts["mma"] + counts["wgmma"] + counts["tcgen05 mma"]:
        used.append("no tensor cores")
    used += ["no TMA"] * (not counts["TMA copies"])
    used.append(f"{local} B of local memory" if local else "no local memory before register allocation")
    lines = [f"{short_name(name)}: {len(opcodes)} instructions, each counted once even in a loop"]
    for space in "global", "shared":
        lines.append(
            f"  {space} loads: {_widths(opcodes, 'ld', space)}; stores: {_widths(opcodes, 'st', space)}"
        )
    return "\n".join([*lines, "  " + ", ".join(used)])


def ptx_report(kernels: Mapping[str, str]) -> str:
    shown = dict(list(kernels.items())[:_MAX_KERNELS])
    head = "\n".join(summary(name, code) for name, code in shown.items())
    room = (MAX_CHARACTERS - len(head)) // len(shown)
    # A mangled name is repeated in every parameter's.
    return "\n\n".join(
        [head, *(_cut(code.replace(f"{name}_param", "param"), room) for name, code in shown.items())]
    )


def _widths(opcodes: list[str], operation: str, space: str) -> str:
    widths: Counter[int] = Counter()
    for opcode in opcodes:
        if opcode.startswith(f"{operation}.") and f".{space}" in opcode:
            lanes, bits = re.search(r"\.v(\d)\.", opcode), re.search(r"\.[bsuf](\d+)$", opcode)
            if bits:
                widths[int(lanes[1] if lanes else 1) * int(bits[1]) // 8] += 1
    return (
        ", ".join(f"{count} × {width} B" for width, count in sorted(widths.items(), reverse=True)) or "none"
    )


def _cut(code: str, room: int) -> str:
    """Keeps both ends, where the loads and the stores are."""
    if len(code) <= room:
        return code
    start, end = code[: 2 * room // 3].rpartition("\n")[0], code[-(room // 3) :].partition("\n")[2]
    left_out = code.count("\n") - start.count("\n") - end.count("\n") - 1
    return f"{start}\n[{left_out} lines left out]\n{end}"
