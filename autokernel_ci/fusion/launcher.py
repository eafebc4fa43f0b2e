"""The Python of a generated kernel: `supports`, and the parts of `kernel_fn` that every template needs."""

import itertools
from collections.abc import Iterable, Sequence

import torch

from autokernel_ci.fusion.axes import Axes, Axis, Fixed, Unsupported, joined, without
from autokernel_ci.fusion.program import Buffer, Program
from autokernel_ci.fusion.values import Value

_WIDTH = 110


def indented(lines: Iterable[str], by: str = "    ") -> str:
    return "".join(f"{wrapped(by + line)}\n" for line in lines)


def wrapped(line: str) -> str:
    """A long line breaks after the commas that are inside its outermost brackets."""
    pieces, depth = [""], 0
    for character in line:
        depth += (character in "([{") - (character in ")]}")
        pieces[-1] += character
        if character == "," and depth == 1:
            pieces.append("")
    rows, margin = pieces[:1], " " * (len(line) - len(line.lstrip()) + 3)
    for piece in pieces[1:]:
        rows[-1:] = [rows[-1] + piece] if len(rows[-1] + piece) <= _WIDTH else [rows[-1], margin + piece]
    return "\n".join(rows)


def as_tuple(items: Iterable[str]) -> str:
    items = list(items)
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def entry_points(program: Program, lines: Sequence[str]) -> str:
    """`lines` compute the results, which are allocated before them."""
    names, sizes = ", ".join(buffer.name for buffer in program.inputs), _sizes(program)
    tests = [test for buffer in program.inputs for test in _tests(program, buffer)]
    varying = (program.size(joined(buffer.dims)) for buffer in program.results)
    tests += [f"{size} < MAX_ELEMENTS" for size in dict.fromkeys(varying)]
    parameters, unpacking = names, []
    if signature := program.signature:
        pairs = zip(program.inputs, signature.sources, strict=True)
        parameters, unpacking = (
            signature.parameters,
            [f"{buffer.name} = {source}" for buffer, source in pairs],
        )
    read = [buffer for buffer in program.inputs if any(f"{buffer.name}.shape" in size for size in sizes)]
    ranks = "".join(f" or {buffer.name}.dim() != {len(buffer.dims)}" for buffer in read)
    checks = [*unpacking, f"if not is_served({names}){ranks}:", "    return False", *sizes, "return ("]
    checks += [f"    {'and ' * bool(number)}{test}" for number, test in enumerate(tests)]
    results = (result.name + _permute(_inverse(result.order)) for result in program.results)
    made = *program.results, *program.temporaries
    body = [*unpacking, *sizes, *(allocation(program, result) for result in made), *lines]
    body.append(f"return {program.returned.format(*results)}")
    functions = {"supports": [*checks, ")"], "kernel_fn": body}
    return "\n\n".join(f"def {name}({parameters}):\n{indented(text)}" for name, text in functions.items())


def _sizes(program: Program) -> list[str]:
    """Reads the size of each axis that varies from a dimension of an input."""
    dims = [(b.name, dim, axes) for b in program.inputs for dim, axes in enumerate(b.dims)]
    found: dict[Axis, str] = {}
    while unknown := without(program.names, found):
        for name, dim, axes in sorted(dims, key=lambda each: len(each[2])):
            if len(wanted := set(axes) & set(unknown)) == 1:
                others = program.size(without(axes, wanted))
                divisor = "" if others == "1" else f" // ({others})" if " " in others else f" // {others}"
                found[wanted.pop()] = f"{name}.shape[{dim}]{divisor}"
                break
        else:
            raise Unsupported("one of its sizes cannot be read from its inputs")
    return [f"{program.names[axis]} = {text}" for axis, text in found.items()]


def _tests(program: Program, buffer: Buffer) -> list[str]:
    name = buffer.name
    form = f"({name}.shape, {name}.dtype) == ({as_tuple(map(program.size, buffer.dims))}, {buffer.dtype})"
    return [form, *(f"repeats({name}, {dim})" for dim in buffer.repeats)]


def allocation(program: Program, buffer: Buffer) -> str:
    """With its dimensions as they lie in memory."""
    shape = as_tuple(program.size(buffer.dims[dim]) for dim in buffer.order)
    return f"{buffer.name} = t0.new_empty({shape}, dtype={buffer.dtype})"


def dense(buffer: Buffer) -> str:
    """An input, laid out as the generated addresses assume. It is copied only if it comes otherwise."""
    return f"{_once(buffer)}{_permute(buffer.order)}.contiguous()"


def _once(buffer: Buffer) -> str:
    cuts = [":1" if dim in buffer.repeats else ":" for dim in range(max(buffer.repeats, default=-1) + 1)]
    return f"{buffer.name}[{', '.join(cuts)}]" if cuts else buffer.name


def _permute(order: Sequence[int]) -> str:
    return "" if list(order) == sorted(order) else f".permute({', '.join(map(str, order))})"


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def operand(program: Program, load: Value, groups: Sequence[Axes], dtype: torch.dtype) -> str:
    """A factor of a product, with one dimension for each group of axes. It is a view wherever it can be."""
    if load.op != "load" or load.type is not float:
        raise Unsupported("a factor of its product is computed, and not read")
    buffer, wanted = program.input(load), joined(groups)
    if not set(joined(load.dims)) <= set(wanted):
        raise Unsupported("its product has a batch")
    text = _once(buffer) + ("" if buffer.dtype == dtype else f".to({dtype})")
    neighbours: set[object] = {pair for group in groups for pair in itertools.pairwise(group)}
    runs: list[list[Axis | Fixed]] = []  # of neighbours in both a dimension and a group
    for dim in load.dims:
        for before, term in zip((None, *dim), dim, strict=False):
            if (before, term) in neighbours:
                runs[-1].append(term)
            else:
                runs.append([term])
    shape = [program.size(dim) for dim in load.dims]
    free = [run for run in runs if isinstance(run[0], Axis)]
    order = sorted(range(len(free)), key=lambda number: wanted.index(free[number][0]))
    if free != runs or order != sorted(order):
        text, shape = _reshape(text, shape, runs, program), [program.size(free[number]) for number in order]
        picks = [str(run[0].at) if isinstance(run[0], Fixed) else ":" for run in runs]
        text += f"[{', '.join(picks)}]" * (free != runs) + _permute(order)
    if missing := without(wanted, joined(load.dims)):
        sizes = [program.size([axis]) for axis in wanted]
        ones = ("1" if axis in missing else size for axis, size in zip(wanted, sizes, strict=True))
        text, shape = f"{text}.reshape({', '.join(ones)}).expand({', '.join(sizes)})", sizes
    return _reshape(text, shape, groups, program)


def _reshape(text: str, shape: list[str], dims: Sequence[Sequence[Axis | Fixed]], program: Program) -> str:
    sizes = list(map(program.size, dims))
    return text if sizes == shape else f"{text}.reshape({', '.join(sizes)})"
