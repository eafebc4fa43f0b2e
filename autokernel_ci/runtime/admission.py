"""Decides which calls a kernel takes: those for which the user's code still computes what was judged.

A call of a new kind is traced, and the trace is held against the binding's. The first call of each size
bucket also runs the original beside the kernel. An answer stands for as long as the Python values that the
code read stay the same.
"""

import contextlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from autokernel_ci.runtime.answers import Answers, Runner, answers_for
from autokernel_ci.runtime.cache_calls import on_stand_ins
from autokernel_ci.runtime.comparison import KernelRaised, compare, heeds, with_random_values
from autokernel_ci.runtime.declines import Reason, Refusal
from autokernel_ci.runtime.errors import BindingWarning, DrawsNumbers, Untraceable, describe
from autokernel_ci.runtime.fingerprint import has_fingerprint, is_in_mode
from autokernel_ci.runtime.guard import is_plain
from autokernel_ci.runtime.invocation import Invocation, Tensors, first_places
from autokernel_ci.runtime.kernel_file import source_names
from autokernel_ci.runtime.layout import Order, laid_out, rough_layout
from autokernel_ci.runtime.loaded import LoadedKernel
from autokernel_ci.runtime.modes import has_function_mode, unobserved
from autokernel_ci.runtime.python_state import HOOKS
from autokernel_ci.runtime.reads import Reads
from autokernel_ci.runtime.second_derivative import detour_for
from autokernel_ci.runtime.sizes import bucket_of, evaluate, is_trace, sizes_of, trace_symbolically
from autokernel_ci.runtime.swap import DECLINED, originals_only
from autokernel_ci.runtime.trace import Lines, record, with_aliases

# Past these, calls of a new kind run the original: the code's Python values, or its branches, never settle.
MAX_VARIANTS = 256  # of a binding, or of each layer if the site takes a cache
MAX_TRACES = 128  # of a variant
_lock = threading.RLock()  # a variant that is being traced does not yet know which calls are its own


@dataclass(frozen=True)
class Approval:
    lines: Lines = ()  # the trace that the code runs
    conditions: tuple[str, ...] = ()  # on the sizes at which it does
    state: frozenset[str] = frozenset()  # the module's tensors that it reads
    orders: tuple[Order, ...] | None = None  # that the kernel's outputs must be given
    pinned: Tensors = field(default_factory=dict)  # buffers that the kernel ignores, as when it was right


@dataclass(eq=False)
class _Variant:
    """What is known of the calls that find the same Python values."""

    answers: Answers
    reads: Reads
    traced: dict[Any, list[Approval]] = field(default_factory=dict)  # by layout; not yet compared
    compared: dict[Any, Approval | Refusal] = field(default_factory=dict)  # by bucket and conditions
    refused: dict[Any, Refusal] = field(default_factory=dict)  # by bucket
    traces: int = 0


@dataclass
class _Variants:
    known: list[_Variant] = field(default_factory=list)
    made: int = 0


class Admission:
    def __init__(self, kernel: LoadedKernel) -> None:
        self._kernel, self._binding = kernel, kernel.binding
        self._kernel_names = source_names(kernel.launcher)
        self._variants: dict[Any, _Variants] = defaultdict(_Variants)  # by the call's layers
        self._is_quiet = False
        self._no_variant = Refusal(Reason.UNSETTLED)  # for a call that finds none
        self.mismatch = ""  # why the code is not the binding's, for as long as no call has matched

    def runner(self, call: Invocation) -> tuple[Runner, Answers | None]:
        """For an eager call that the guard accepts, and where later calls like it find their answer."""
        with _lock:
            if isinstance(variant := self._variant_for(call), Refusal):
                return variant, None
            if runner := variant.answers.runner(call.module, call.args, call.kwargs):
                return runner, variant.answers
            answer, is_final = self._attempt(call, variant)
            runner = answer if isinstance(answer, Refusal) else self._runner(answer, call)
            if is_final and isinstance(answer, Approval):
                variant.answers.approve(call, runner, answer.conditions)
            elif is_final:
                variant.answers.add(call, runner)
            return runner, variant.answers

    def approval(self, call: Invocation) -> Approval | Refusal:
        with _lock:
            variant = self._variant_for(call)
            return variant if isinstance(variant, Refusal) else self._attempt(call, variant)[0]

    def _variant_for(self, call: Invocation) -> _Variant | Refusal:
        if has_function_mode():
            return Refusal(Reason.TRANSFORMED)
        variants = self._variants[call.layers]
        found = next((variant for variant in variants.known if variant.answers.applies_to(call)), None)
        if found is None and variants.made < MAX_VARIANTS:
            variants.made += 1
            heeds_mode = self._binding.traces is None or "training" in self._kernel_names  # as `_misfit` does
            reads = Reads(["training"] if heeds_mode else [])
            try:
                variants.known.append(found := _Variant(answers_for(reads, call), reads))
                self._no_variant = Refusal(Reason.UNSETTLED)
            except Untraceable as error:
                self._no_variant = Refusal(Reason.UNTRACEABLE, str(error))
            if variants.made == MAX_VARIANTS:
                del variants.known[1:-1]  # so that a call which finds none is quick to learn it
                site = self._binding.site
                self._kernel.warn(
                    f"the original code runs at {site}: the Python values that it reads keep changing"
                )
        return found or self._no_variant

    def _attempt(self, call: Invocation, variant: _Variant) -> tuple[Approval | Refusal, bool]:
        """The second is False if a call like this one may yet get another answer."""
        # A frame that Dynamo has given up on runs eagerly, and Dynamo would compile what that frame calls.
        decide = (
            torch._disable_dynamo(Admission._decide) if "torch._dynamo" in sys.modules else Admission._decide
        )
        failure = ""
        try:
            with unobserved():
                return decide(self, call, variant), not _is_capturing(call)
        except KernelRaised as error:
            self._kernel.retire(failure := describe(error.__cause__ or error, 2000))
            return Refusal(Reason.RAISED, failure), False
        except BindingWarning:  # the user has made it an error
            raise
        except Exception as error:
            variant.traces += 1
            with contextlib.suppress(Exception), call.rehearsal() as rehearsal:
                rehearsal.run()  # if this raises too, the call is at fault, and is about to show it
                failure = describe(error)
        if failure:
            self._warn(f"it could not be checked: {failure}")
        return Refusal(Reason.UNTRACEABLE, failure or "the original raises for this call"), False

    def _decide(self, call: Invocation, variant: _Variant) -> Approval | Refusal:
        if misfit := self._misfit(call):
            return misfit
        state, sizes = call.state().values(), sizes_of(call.tensors)
        layout = (
            first_places(call.tensors),
            *((x.dtype, x.device, x.requires_grad, x.shape, x.stride()) for x in state),
            *map(rough_layout, call.tensors),
        )
        bucket = layout, bucket_of(sizes)
        traced = variant.traced.setdefault(layout, [])
        found = next((each for each in traced if all(evaluate(c, sizes) for c in each.conditions)), None)
        if found and (bucket, found.conditions) in variant.compared:
            return variant.compared[bucket, found.conditions]
        if not found and bucket in variant.refused:
            return variant.refused[bucket]
        if _is_capturing(call):
            return Refusal(Reason.CAPTURE)
        if variant.traces >= MAX_TRACES:
            return Refusal(Reason.UNSETTLED)
        if found is None:
            variant.traces += 1
            try:
                answer = self._trace(call, variant.reads)
            finally:  # the code may have read values that no earlier call did
                try:
                    variant.answers = answers_for(variant.reads, call)
                except Untraceable as error:  # it names a generator, or too much
                    answer = Refusal(Reason.UNTRACEABLE, str(error))
            if isinstance(answer, Refusal):
                variant.refused[bucket] = answer
                return answer
            traced.append(found := answer)
        return self._compare(call, found, variant, bucket)

    def _misfit(self, call: Invocation) -> Refusal | None:
        """What can be told without running any of the user's code."""
        guard, state, module = self._binding.guard, call.state(), call.module
        for name, x in state.items():
            if not is_plain(x):
                return Refusal(Reason.LAYOUT, f"the module's {name}")
            if x.device != call.device and x.dim():
                return Refusal(Reason.DEVICE, f"the module's {name} is on {x.device}")
            if x.dtype is not (judged := guard.parameters.get(name, x.dtype)):
                return Refusal(Reason.DTYPE, f"the module's {name} is {x.dtype}, not {judged}")
        if call.needs_gradient and not guard.backward:
            return Refusal(Reason.GRADIENT)
        if module is None:
            return None
        if ("training" in self._kernel_names and module.training != guard.training) or (
            self._binding.traces is None and not is_in_mode(module, guard.training)
        ):
            return Refusal(Reason.MODE)
        has_global_hook = any(getattr(all_modules, f"_global{name}") for name in HOOKS)
        for path, child in [*module.named_modules()][1:]:
            if has_global_hook or "forward" in vars(child) or any(getattr(child, name) for name in HOOKS):
                return Refusal(Reason.HOOK, "a global hook" if has_global_hook else path)
        return None

    def _trace(self, call: Invocation, reads: Reads) -> Approval | Refusal:
        binding, sizes = self._binding, sizes_of(call.tensors)
        if binding.target.pattern:  # it has been found in the graph, operator by operator
            return Approval()
        with call.rehearsal() as rehearsal:
            try:
                trace = record(rehearsal, reads)
            except DrawsNumbers:  # as any model with dropout does in training
                return Refusal(Reason.RANDOM)
            except Untraceable as error:
                self._warn(str(error))
                return Refusal(Reason.UNTRACEABLE, str(error))
            if binding.traces is None:
                stored = [trace.lines] if has_fingerprint(call.site, binding) else []
            else:
                stored = [with_aliases(lines, call) for lines in binding.traces]
                stored = [lines for lines in stored if is_trace(lines, trace.lines, sizes)]
            if not stored:
                self._warn("it does not compute what the kernel was judged on")
                return Refusal(Reason.CHANGED)
            self._is_quiet, self.mismatch = True, ""
            if not trace.depends_on_sizes:
                return Approval(trace.lines, (), trace.state)
            symbolic = trace_symbolically(rehearsal, binding.guard.form_of(call.args, call.kwargs).axes)
        agrees = symbolic and is_trace(symbolic.lines, trace.lines, sizes)
        if symbolic and agrees and (binding.traces is None or any(map(symbolic.is_same_as, stored))):
            return Approval(symbolic.lines, symbolic.conditions, trace.state)
        return Approval(trace.lines, tuple(f"{name} == {size}" for name, size in sizes.items()), trace.state)

    def _warn(self, reason: str) -> None:
        """Once, and only if no call has matched: the binding is then of no use, as far as is known."""
        was_quiet, self._is_quiet = self._is_quiet, True
        if not was_quiet:
            self.mismatch = reason
            self._kernel.warn(f"the original code runs at {self._binding.site}: {reason}")

    def _compare(
        self, call: Invocation, traced: Approval, variant: _Variant, bucket: Any
    ) -> Approval | Refusal:
        def kernel(call: Invocation) -> Any:
            def run(*args: Any, **kwargs: Any) -> Any:
                return self._kernel.run(call.module, args, kwargs)

            with originals_only():
                return on_stand_ins(run, call.args, call.kwargs)

        is_region = self._binding.target.pattern is not None  # the pass lays its outputs out
        has_no_trace = self._binding.traces is None and not is_region
        if (agreement := compare(call, kernel)) is None:  # `supports` may accept others in the bucket
            return Refusal(Reason.SUPPORTS)
        fault = agreement.fault
        if has_no_trace and not fault:  # a warm-up on zeros would show nothing
            fault = (compare(with_random_values(call), kernel) or agreement).fault
        approval: Approval | Refusal = Refusal(Reason.DIFFERS, fault) if fault else Refusal(Reason.STRIDES)
        if not fault and (agreement.imitable or is_region):
            buffers = {path: x for path, x in call.buffers().items() if path in traced.state}
            pinned = {k: x.detach().clone() for k, x in buffers.items() if self._ignores(k, call, kernel)}
            approval = replace(traced, orders=None if is_region else agreement.orders, pinned=pinned)
        variant.compared[bucket, traced.conditions] = approval
        if fault:  # with no trace to go by, it may be the user's code that differs, and only here
            self._kernel.report_difference(fault, retire=not has_no_trace)
        return approval

    def _ignores(self, path: str, call: Invocation, kernel: Callable[[Invocation], Any]) -> bool:
        """A buffer, such as a mask of all ones. Where this call cannot tell, the kernel's source does."""
        if heeds(call, kernel, path):
            return False
        names = {path.rpartition(".")[2], "forward"}
        return heeds(call, Invocation.run, path) or names.isdisjoint(self._kernel_names)

    def _runner(self, approval: Approval, first: Invocation) -> Runner:
        run, detour = self._kernel.run, detour_for(first, approval.state) if first.needs_gradient else None
        if not (approval.orders or approval.pinned or detour):
            return run

        def runner(module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            call = self._kernel.invocation(module, args, kwargs)
            if approval.pinned and not _still_hold(call, approval.pinned):
                return Refusal(Reason.BUFFER)
            if (result := run(module, args, kwargs)) is DECLINED:
                return result
            result = laid_out(result, approval.orders)
            return detour(call, result) if detour else result

        return runner


def _is_capturing(call: Invocation) -> bool:
    return call.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _still_hold(call: Invocation, pinned: Tensors) -> bool:
    state = call.state()
    return not _is_capturing(call) and all(
        torch.equal(state[path], values) for path, values in pinned.items()
    )
