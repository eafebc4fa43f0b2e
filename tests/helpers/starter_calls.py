"""Small calls that reach the edges of each family, and calls that a starter must decline."""

import math

import torch

INF, NAN = math.inf, math.nan


def calls(family, dtype, device):
    """Positional arguments that the family's starters accept. The first call is an ordinary one."""
    generator = torch.Generator().manual_seed(0)

    def r(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    def poisoned(x):
        x[0, 1], x[1, -1], x[2, 0], x[3], x[4, :-1] = NAN, INF, -INF, -INF, -INF
        return x

    def labels(*values):
        return torch.tensor(values, dtype=torch.int64, device=device)

    rows = [r(2, 9, 768) + 3, r(5, 17), r(3, 1), r(40, 6).T, r(7, 80)[:, 1:65], r(257)[1:], r(3, 0, 24)]
    rows += [r(2, 33000) + 1, r(4, 64, scale=1e-3), poisoned(r(6, 48))]
    sums = [  # x, weight, offset, residual, keep_sum
        (r(2, 5, 768), r(768), 1.0, r(2, 5, 768), True),
        (r(5, 17), r(17), 0.0, r(17, 5).T, False),
        (r(2, 33000), r(33000), 0.0, r(2, 33000), True),
        (r(0, 8), r(8), 0.0, r(0, 8), True),
    ]
    match family:
        case "rmsnorm":
            extra = [(r(4, 64), r(128).float()[::2], 1e-2, 1.0), (r(4, 64), r(64).half(), 0, 1)]
            return [(x, r(x.shape[-1])) for x in rows] + extra + [(x, w, 1e-6, *rest) for x, w, *rest in sums]
        case "layernorm":
            extra = [(r(4, 64), r(64), None, 1e-2), *((x, w, -w, 1e-5, *rest) for x, w, *rest in sums)]
            return [(x, r(x.shape[-1]), r(x.shape[-1])) for x in rows] + extra
        case "softmax":
            return [(x,) for x in [*rows, r(3, 50, scale=1e3), poisoned(r(5, 33000))]]
        case "reduce":
            inner = [(r(3, 70, 5), 1), (r(9, 130), 0), (r(3, 0, 2), -2)]
            maxima = [(rows[-1], -1), (rows[-1], 0), (r(2, 33000) - 9, -1), (r(3, 70, 5) - 9, 1)]
            return [(x,) for x in rows] + inner + [(x, dim, "max") for x, dim in maxima]
        case "matmul":
            return [
                (r(130, 80), r(144, 80).T, r(144)),
                (r(33, 5).T, r(33, 18)[:, 1:]),
                (r(3, 0), r(0, 4), r(4)),
                (r(3, 0), r(0, 4), r(4), "silu"),
                (r(130, 80), r(80, 144), None, "gelu"),
                (r(130, 80), r(131, 80).T, r(131), "relu"),
                (r(1, 264), r(40, 264).T, r(80)[::2], "relu2"),
                (r(19, 264), r(264, 40), None, "gelu_tanh"),
            ]
        case "cross_entropy":
            odd, bad = labels(0, 20010, -100, 7, 20003, 9, 1, 2, 3), poisoned(r(6, 48))
            return [
                (r(9, 20011, scale=4), odd),
                (r(9, 20015)[:, 3:-1], odd, True),
                (r(3, 4).T, labels(0, 1, 2, 1)),
                (r(3, 3, scale=1e3), labels(2, 0, 1)),
                (r(2, 1), labels(0, 0)),
                (r(2, 16), labels(-100, -100)),
                (r(0, 16), labels()),
                (bad, labels(-100, -100, 1, -100, 47, 0)),
                *[(bad[i : i + 1], labels(0)) for i in range(4)],
            ]
        case "flash_attention":
            q, k, v, cache = r(2, 2, 70, 64), r(2, 2, 140, 64), r(2, 2, 140, 64), r(1, 1, 1100, 64)
            padding, added = r(2, 1, 70, 140) > -1, r(70, 140)
            padding[0, 0, 3] = padding[1, 0, :, :130] = False
            added[5], added[6, :135], added[7, 1:] = -INF, -INF, torch.finfo(dtype).min
            return [
                (r(2, 150, 4, 64).transpose(1, 2), r(2, 2, 150, 64), r(2, 2, 150, 64)),
                (r(1, 1, 2, 24), r(1, 1, 5, 24), r(1, 1, 5, 24)),
                (r(1, 1, 70, 24), r(1, 1, 5, 24), r(1, 1, 5, 24)),
                (r(1, 1, 3, 256), r(1, 1, 70, 256), r(1, 1, 70, 256), False, 0.1),
                (r(1, 1, 0, 16), r(1, 1, 5, 16), r(1, 1, 5, 16)),
                (q, k, v, False, None, padding),
                (q, k, v, True, -0.1, added),
                (q, k, v, True, 0.0),
                (r(1, 4, 1, 64), cache, -cache, False),
                (r(1, 4, 1, 64), cache, -cache, False, None, torch.arange(1100, device=device)[None] < 90),
            ]
        case "fused_mlp":
            x, down, both = r(2, 140, 72), r(24, 264, scale=0.1), r(528, 72, scale=0.2)
            gate, up, conv = *both.chunk(2), r(72, 264, scale=0.2).T
            return [
                (x, gate, up, down),
                (x, up, gate, None, "relu2", r(264), r(528)[::2]),
                (x, conv, None, down, "gelu_tanh", r(264), None, r(24)),
                (x, conv, r(72, 264).T, None, "relu"),
                (x, gate, None, None, "gelu", r(264)),
                (x, gate, conv, None),
                (r(280, 80)[:, 1:73], gate, up, down),
                (r(17), r(5, 17), None, r(3, 5), "gelu"),
                (r(1, 72), gate, up, down, "silu", r(264), r(264), r(24)),
                (r(5, 72), conv, None, r(264, 24, scale=0.1).T, "gelu"),
                (r(3, 0, 72), gate, up, down),
                (poisoned(r(280, 72)), gate, None, None, "relu"),
            ]
        case "rotary_embedding":
            return [
                (r(2, 37, 6, 64).transpose(1, 2), r(1, 1, 37, 64), r(1, 1, 37, 64), False, True),
                (r(2, 3, 37, 64), r(37, 32), r(37, 32)),
                (r(2, 9, 3, 128), r(2, 9, 1, 16).float(), r(2, 9, 1, 16).float(), False),
                (r(2, 3, 5, 23), r(2, 3, 5, 12), r(2, 3, 12, 5).mT, True, True),
                (r(3, 20, 6).mT[..., 1:], r(7), r(7)),
                (poisoned(r(6, 48)), r(6, 24), r(6, 24), False),
                (r(2, 0, 8), r(0, 4), r(0, 4)),
            ]


def declined(family, dtype, device):
    """Calls that PyTorch would reject, or that the starters do not cover."""
    x, v, q = (torch.ones(shape, dtype=dtype, device=device) for shape in [(4, 8), (8,), (1, 3, 4, 16)])
    other = torch.bfloat16 if dtype == torch.float16 else torch.float16
    targets = torch.zeros(4, dtype=torch.int64, device=device)
    return {
        "rmsnorm": [(x, v[:7]), (x.double(), v), (x, v.to("meta")), (x, v, 1e-6, 0.0, x[:3])],
        "layernorm": [
            (x, v[:7], None),
            (x, v, v[:7]),
            (x, v.to(other), None),
            (x, v, v.to("meta")),
            (x, v, v, 1e-5, 0.0, x.double()),
        ],
        "softmax": [(x.long(),), (x.double(),)],
        "reduce": [(x, 2), (x.int(),), (x, (0, 1)), (x, 0, "mean"), (x[:0], 0, "max")],
        "matmul": [(x, x), (x, x.T.to(other)), (x, x.T, v), (x, x.T, None, "tanh")],
        "cross_entropy": [(x, targets[:3]), (x, targets.int()), (x, x), (x, targets.to("meta"))],
        "flash_attention": [
            (q, q[:, :2], q[:, :2]),
            (q, q.to(other), q),
            (q, q, q[:, :, :3]),
            (q, q, q, False, None, x),
        ],
        "fused_mlp": [(x, x.T, None, None), (x, x, x[:3], None), (x, x, x, x), (x, x, x, None, "tanh")],
        "rotary_embedding": [(x, x, x), (x, x[:3, :4], x[:3, :4]), (x, v[:3], v[:3], True, True)],
    }[family]
