"""The cards that the starters are compiled for, and the calls that ask the most of them."""

import re
from types import SimpleNamespace
from unittest import mock

import torch
from starter_checks import FORMULAS, ROOT, TENSOR_CORE_FAMILIES
from triton_modes import SHARED_MEMORY

import autokernel_ci
from autokernel_ci.runtime import native
from autokernel_ci.runtime.kernel_file import load_kernel

FAMILIES = (*FORMULAS, "projections", "linear_cross_entropy")
PRODUCT_FAMILIES = (*TENSOR_CORE_FAMILIES, "projections", "linear_cross_entropy")
TENSOR_MEMORY_COLUMNS = 512
TENSOR_CORES = re.compile(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma")


def check_limits(binary, arch):
    used = binary.metadata
    assert used.shared <= SHARED_MEMORY[arch], f"{binary.name} needs {used.shared} bytes"
    assert (used.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS
    if "tt.dot" in binary.asm["ttir"]:
        assert used.num_stages > 1, f"{binary.name} has one stage"


def pretend_card(arch, patch=setattr):
    """Make CPU tensors pass for those of such a card. It has two multiprocessors, so small calls fill it."""
    major, minor = divmod(arch, 10)
    card = SimpleNamespace(
        major=major, minor=minor, multi_processor_count=2, shared_memory_per_block_optin=SHARED_MEMORY[arch]
    )
    patch(torch.Tensor, "is_cuda", True)
    patch(torch.cuda, "get_device_properties", lambda device: card)
    patch(torch.cuda, "get_device_capability", lambda: (major, minor))


def cuda_launcher(family):
    """The launcher as it loads on the pretended card, with a mock for its library. Then its defines."""
    with (
        mock.patch.object(autokernel_ci, "load_native") as load_native,
        mock.patch.object(torch.cuda, "is_available", lambda: torch.empty(0).is_cuda),
    ):
        return load_kernel(ROOT / "cuda" / f"{family}.py"), load_native.call_args.kwargs


def cuda_library(family, arch):
    return native.build(ROOT / "cuda" / f"{family}.cu", cuda_launcher(family)[1], arch)


def demanding_calls(family):
    """Calls that reach each kernel of the family's Triton starter, with its largest tiles."""

    def half(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    x, w, bias, targets = half(512, 128), half(512, 128), half(512), torch.zeros(512, dtype=torch.int64)
    odd, wide = half(512, 131), half(2, 40001)
    match family:
        case "rmsnorm" | "layernorm":
            rows = [half(2, 4096).float(), half(2, 8192), half(2, 16384), wide]
            affine = 1 + (family == "layernorm")
            plain = [(x, *[x[0]] * affine) for x in rows]
            return plain + [(*args, 1e-5, 0.0, args[0], True) for args in plain[:3]]
        case "softmax":
            return [(odd,), (wide,), (wide[:1].expand(8, -1),)]
        case "reduce":
            return [(wide,), (x, 0, "max")]
        case "cross_entropy":
            return [(wide, targets[:2]), (wide.float(), targets[:2])]
        case "rotary_embedding":
            return [(x, w[:, :64], w[:, :64]), (x, w, w, False, True)]
        case "matmul":
            few = [(x[:rows], w.T) for rows in (1, 64)]
            return [(x, w.T), (x, half(128, 512), bias, "gelu"), *few, (odd, odd.T)]
        case "projections":
            few = [(x[:rows], w, w) for rows in (1, 64)]
            return [(x, w, w, w, bias), *few, (odd, odd, odd)]
        case "fused_mlp":
            gate, up, down = *half(1024, 128).chunk(2), half(128, 512)
            few = [(x[:rows], gate, up, down) for rows in (1, 64)]
            return [(x, gate, up, down), (x, down.T, None, down, "gelu", bias), (odd, odd, None, None), *few]
        case "linear_cross_entropy":
            return [(x, half(601, 128), targets), (x.half(), w.half(), targets, bias.half())]
        case "flash_attention":
            heads = [half(1, 1, 512, dim) for dim in (64, 128, 256)]
            heads.append(heads[-1].float())
            masked = [(q, q, q, False, None, q.new_zeros(512, 512)) for q in heads[1:]]
            return [(q, q, q) for q in heads] + masked + [(q[:, :, :1], q, q, False) for q in heads[1:]]
