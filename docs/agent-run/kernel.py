"""ConvNextV2GRN with one read of the input: a group of blocks holds a sample in shared memory."""

from autokernel_ci import load_native

PARTS = 32
PREFETCH = 4
TUNABLES = {"PARTS": [16, 32], "PREFETCH": [0, 2, 4, 7, 13]}

library = load_native(__file__, PARTS=PARTS, PREFETCH=PREFETCH)


def supports(module, hidden_states):
    x = hidden_states
    return (
        x.dim() == 4
        and x.numel() > 0
        and x.shape[3] == 384
        and x.is_contiguous()
        and x.data_ptr() % 16 == 0
        and x.shape[1] * x.shape[2] < 2**24
        and module.weight.is_contiguous()
        and module.bias.is_contiguous()
    )


def kernel_fn(module, hidden_states):
    x = hidden_states
    # One allocation: the result, then fp32 partial sums and an int32 counter for each sample.
    buffer = x.new_empty(x.numel() + 2 * x.shape[0] * (PARTS * 384 + 1))
    library.grn(buffer, x, module.weight.detach(), module.bias.detach())
    return buffer[: x.numel()].view(x.shape)
