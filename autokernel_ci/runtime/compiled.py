"""Decides, while Dynamo traces, whether a kernel takes a call.

First a call is made up from Dynamo's fake tensors, and checked as an eager one is. Dynamo then traces the
original, which makes it guard all that the original reads. If the nodes that this adds are the computation
that was checked, they leave the graph again, and the kernel is traced in their place.

Both steps read `self`, `module`, `args`, `kwargs` and `expected` from the frame that is being traced.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable, UserDefinedObjectVariable, VariableTracker
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols, guard_scalar

from autokernel_ci.runtime.admission import Admission, Approval
from autokernel_ci.runtime.comparison import with_random_values
from autokernel_ci.runtime.declines import Reason, Refusal
from autokernel_ci.runtime.graph import value_of
from autokernel_ci.runtime.invocation import Invocation, Tensors, allocate_like
from autokernel_ci.runtime.layout import Order, writable
from autokernel_ci.runtime.loaded import LoadedKernel
from autokernel_ci.runtime.reads import Reads
from autokernel_ci.runtime.sizes import evaluate, is_trace, sizes_of
from autokernel_ci.runtime.tensors import leaves, map_leaves
from autokernel_ci.runtime.trace import Lines, record

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PENDING = "_autokernel_pending"
STATIC_ONLY = Refusal(Reason.NOT_COMPILABLE, "with symbolic sizes")


@dataclass(frozen=True)
class _Pending:
    call: Invocation  # with fake tensors
    approval: Approval
    last: fx.Node  # before the original's


def has_known_sizes() -> bool:
    """No guard can hold for a size that depends on the data."""
    return not free_unbacked_symbols(_tensors(InstructionTranslator.current_tx().output))


def count_decline(refusal: Refusal) -> None:
    """The kernel is read from the frame: Dynamo would guard an argument, and recompile for another one."""
    output: Any = InstructionTranslator.current_tx().output
    frame, kernel = output.current_tx, _local(output, "self").value
    while frame := frame.parent:
        runs_kernel = frame.f_code is LoadedKernel._run_unadapted.__code__
        if runs_kernel and frame.symbolic_locals["self"].realize().value is kernel:
            return  # the kernel made this call itself, to reach the original
    kernel.declines.add(refusal, _tensors(output), {}, True)


def begin(kernel: LoadedKernel, admission: Admission) -> bool:
    """Whether the original should be traced, for `finish` to look at."""
    if refusal := _begin(InstructionTranslator.current_tx().output, kernel, admission):
        count_decline(refusal)
    return refusal is None


def _begin(output: Any, kernel: LoadedKernel, admission: Admission) -> Refusal | None:
    if getattr(output, _PENDING, None):
        return Refusal(Reason.NESTED)
    if kernel.binding.guard.static_only and free_symbols(_tensors(output)):
        return STATIC_ONLY
    variable = _local(output, "module")
    if kernel.original is None and (variable.source is None or not hasattr(variable, "value")):
        return Refusal(Reason.UNTRACEABLE, "the module was made inside the compiled code")
    try:
        args, kwargs = _arguments(output)
    except NotImplementedError:
        return Refusal(Reason.UNTRACEABLE, "an argument was made inside the compiled code")
    call = kernel.invocation(variable.value if kernel.original is None else None, args, kwargs)
    with unset_fake_temporarily():
        approval = admission.approval(with_random_values(call.with_stand_ins(_made_up)))
    if isinstance(approval, Refusal):
        return approval
    if approval.pinned:
        return Refusal(Reason.BUFFER)
    # Asking about a symbolic size makes Dynamo guard the answer.
    if not all(evaluate(c, sizes_of(call.tensors)) for c in approval.conditions):
        return Refusal(Reason.CHANGED)
    setattr(output, _PENDING, _Pending(call, approval, output.current_tracer.graph._root.prev))
    return None


def finish() -> tuple[Order, ...] | None:
    """None if the original's result must stand. Else the orders to give the kernel's outputs, if any."""
    output: Any = InstructionTranslator.current_tx().output
    if (pending := vars(output).pop(_PENDING, None)) is None:  # the graph broke in between
        return None
    nodes, node = [], pending.last.next
    while node.op != "root":
        nodes += [node] * node.op.startswith("call")
        node = node.next
    results = _tensor_nodes(_local(output, "expected"))
    call, fake_mode = pending.call, output.tracing_context.fake_mode
    state = {path: fake_mode.from_tensor(x, static_shapes=True) for path, x in call.state().items()}
    replay = _Replay(call.site, call.args, call.kwargs, call.is_module, nodes, results, state)
    try:
        with fake_mode, replay.uncached_casts():
            trace = record(replay, Reads(), lambda size: repr(size.node.hint))
    except Exception:
        return None
    sizes = dict(zip(sizes_of(call.tensors), _hints(sizes_of(call.tensors).values()), strict=True))
    if not is_trace(_flat_result(pending.approval.lines), _flat_result(trace.lines), sizes):
        return None
    # The graph of a checkpointed block returns every tensor made in it. The backend drops the unused.
    is_subgraph = output.current_tracer.parent is not None
    if is_subgraph and trace.has_effects:
        return None
    for node in () if is_subgraph else reversed(nodes):
        handles_tensors = leaves(torch.Tensor, [value_of(each) for each in [node, *node.all_input_nodes]])
        if handles_tensors and not node.users and not _is_of_an_input(node, nodes):
            output.remove_node(node)
    return pending.approval.orders or ()


@dataclass(frozen=True)
class _Replay(Invocation):
    nodes: list[fx.Node]
    results: list[fx.Node]
    fake_state: Tensors

    def state(self) -> Tensors:
        return self.fake_state

    def run(self) -> Any:
        values: dict[fx.Node, Any] = {}

        def read(node: fx.Node) -> Any:
            return values[node] if node in values else _value(node)

        for node in self.nodes:
            if not isinstance(value_of(node), _SYMBOLIC):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), read)
                function = (
                    getattr(type(args[0]), node.target) if isinstance(node.target, str) else node.target
                )
                values[node] = function(*args, **kwargs)
        return tuple(map(read, self.results))


def _made_up(index: int, fake: torch.Tensor) -> torch.Tensor:
    """A mask hides nothing, and every index is in range."""
    tensor = allocate_like(fake, _hints(fake.shape), _hints(fake.stride()))
    writable(tensor).fill_(tensor.dtype == torch.bool)
    return tensor


def _local(output: Any, name: str) -> Any:
    return output.current_tx.symbolic_locals[name].realize()


def _tensors(output: Any) -> list[torch.Tensor]:
    """Of the call, as fakes."""
    return [value_of(node) for name in ("args", "kwargs") for node in _tensor_nodes(_local(output, name))]


def _tensor_nodes(variable: Any) -> list[fx.Node]:
    found: list[Any] = []
    VariableTracker.visit(lambda each: found.append(each.realize()), variable)
    return [each.as_proxy().node for each in found if isinstance(each, TensorVariable)]


def _arguments(output: Any) -> Any:
    args = tuple(map(_argument, _local(output, "args").items))
    keywords = _local(output, "kwargs").keys_as_python_constant()
    return args, {name: _argument(variable) for name, variable in keywords.items()}


def _argument(variable: Any) -> Any:
    """A config or a function from outside the graph stands for itself."""
    variable = variable.realize()
    if isinstance(variable, UserDefinedObjectVariable) and variable.source is not None:
        return variable.value
    if variable.is_python_constant():
        return variable.as_python_constant()
    return map_leaves(fx.Proxy, lambda proxy: _value(proxy.node), variable.as_proxy())


def _value(node: fx.Node) -> Any:
    """A kernel has a constant where Dynamo may have made a float symbolic, so such a float is guarded."""
    value = value_of(node)
    return guard_scalar(value) if isinstance(value, torch.SymFloat) else value


def _hints(sizes: Any) -> list[int]:
    return [size if isinstance(size, int) else size.node.hint for size in sizes]


def _is_of_an_input(node: fx.Node, nodes: list[fx.Node]) -> bool:
    """Dynamo keeps such a number, for later code that reads it."""
    return isinstance(value_of(node), _SYMBOLIC) and not any(each in nodes for each in node.all_input_nodes)


def _flat_result(lines: Lines) -> Lines:
    """A graph has the tensors of a result, and not what holds them."""
    return *lines[:-1], " ".join(dict.fromkeys(re.findall(r"\b[tx]\d+(?:\[\d+\])?", lines[-1])))
