"""A recipe that skips padding gives what the plain model gives, wherever anybody may read."""

import copy
import functools
import random

import pytest
import torch
import transformers
from padding_helpers import HEADS, WIDTH, Encoder, Layer, key_mask, masks
from recipe_helpers import applied, recipe_for, taken, write_recipe
from torch import nn
from torch.nn import functional as F

import autokernel_ci
from autokernel_ci.project.step_results import without_padding
from autokernel_ci.runtime.modes import Observer
from autokernel_ci.runtime.padding import attention
from autokernel_ci.runtime.tensors import named_tensors

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SKIP = ["drop-masks", "skip-padding"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def packed():
    """The number of tokens in each run of packed attention."""
    counts, operator = [], attention._attention

    def counted(q, *rest):
        counts.append(len(q))
        return operator._init_fn(q, *rest)

    operator.register_kernel(None, counted)
    yield counts
    operator.register_kernel(None, operator._init_fn)


def declared(root, plain):
    write_recipe(root, recipe_for(plain.eval(), "", SKIP, unread_padding=True))
    return autokernel_ci.apply(copy.deepcopy(plain), root=root, unread_padding=True)


def assert_alike_at_tokens(ours, plain, tolerance=1e-4, **inputs):
    results = [without_padding(named_tensors(model(**inputs)), inputs) for model in (ours, plain)]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
    return results[1]


def assert_alike_for_each_mask(ours, plain, shape=(3, 6), is_declared=False):
    """The last has right padding."""
    x = torch.randn(*shape, WIDTH)
    for name, mask in reversed(masks(*shape).items()):
        result, expected = ours(x, mask), plain(x, mask)
        assert result.stride() == expected.stride() or 1 in expected.shape
        if is_declared:
            result, expected = result[mask.bool()], expected[mask.bool()]
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4, equal_nan=True, msg=name)
    assert taken(ours) == len(masks(*shape))
    return int(mask.sum())


def mean_of_tokens(x, mask):
    return (x * mask[..., None].expand(x.size()).float()).sum(1) / mask.sum(1, keepdim=True)


READERS = {
    "the first token": lambda x, mask: x[:, 0].tanh(),
    "the last real token": lambda x, mask: x[torch.arange(len(x)), mask.sum(1) - 1],
    "a gathered token": lambda x, mask: x.gather(1, mask.argmax(1).view(-1, 1, 1).expand(-1, 1, WIDTH)),
    "a masked mean": mean_of_tokens,
    "a masked maximum": lambda x, mask: x.masked_fill(mask[..., None] == 0, -1e9).amax(1),
    "a loss": lambda x, mask: F.cross_entropy(x.view(-1, WIDTH), (103 * mask - 100).view(-1)),
}
READERS_OF_PADDING = {
    "the last position": lambda x, mask: x[:, -1],
    "a loss with shifted labels": lambda x, mask: F.cross_entropy(
        x.view(-1, WIDTH), (103 * mask - 100).roll(1, 1).view(-1)
    ),
    "the mean of the padding": lambda x, mask: mean_of_tokens(x, 1 - mask),
    "a weight for padding": lambda x, mask: (x * (mask[..., None] + 0.5)).sum(1),
}
MIXERS = {
    "a mean": lambda x, mask: x + x.mean(1, keepdim=True),
    "a mean of the batch": lambda x, mask: x - x.mean(0),
    "a mean of all": lambda x, mask: x * x.square().mean(),
    "a convolution": lambda x, mask: F.avg_pool1d(x.transpose(1, 2), 3, 1, 1).transpose(1, 2),
    "a softmax along the row": lambda x, mask: x.softmax(1),
    "a norm of the row": lambda x, mask: F.layer_norm(x, x.shape[1:]),
    "a shift": lambda x, mask: torch.cat([x[:, 1:], x[:, :1]], 1),
    "a reshape across tokens": lambda x, mask: x.view(len(x), WIDTH, -1).transpose(1, 2),
    "a square transposed": lambda x, mask: x + x.transpose(0, 1),
    "a product of tokens": lambda x, mask: (x @ x.transpose(1, 2)).softmax(-1) @ x,
    "a write through a view": lambda x, mask: (x[:, 0].mul_(2), x)[1],
    "a mask from values": lambda x, mask: x * (x.sum(1, keepdim=True) > 0),
}


@pytest.mark.usefixtures("quick_compiler")
class TestAnEncoder:
    @pytest.mark.parametrize("head", [*READERS, *READERS_OF_PADDING])
    def test_what_the_model_itself_reads_needs_no_declaration(self, tmp_path, packed, head):
        kind = functools.partial(Encoder, head=(READERS | READERS_OF_PADDING)[head])
        tokens = assert_alike_for_each_mask(*applied(tmp_path, "cpu", "", SKIP, kind=kind))
        assert packed[-1] == tokens if head in READERS else packed[-1] > tokens

    def test_padded_outputs_stay_as_they_were_unless_declared(self, tmp_path, packed):
        assert_alike_for_each_mask(*applied(tmp_path, "cpu", "", SKIP, kind=Encoder))
        assert not packed

    @pytest.mark.parametrize("shape", [(3, 6), (1, 5), (WIDTH, WIDTH), (HEADS, HEADS)])
    def test_declared_padding_is_skipped_even_if_sizes_coincide(self, tmp_path, packed, shape):
        ours = declared(tmp_path, plain := Encoder())
        assert assert_alike_for_each_mask(ours, plain, shape, is_declared=True) == packed[-1]

    @pytest.mark.parametrize("mixer", MIXERS.values(), ids=MIXERS)
    def test_what_mixes_positions_gets_the_real_padding(self, tmp_path, mixer):
        ours = declared(tmp_path, plain := Encoder(between=mixer))
        assert_alike_for_each_mask(ours, plain, (4, 4), is_declared=True)

    @pytest.mark.parametrize(
        ("build", "skips"),
        [
            (lambda mask: key_mask(mask) & torch.ones(6, 6, dtype=torch.bool).tril(), True),
            (lambda mask: key_mask(mask) & torch.ones(6, 6, dtype=torch.bool).tril(-1), True),
            (lambda mask: key_mask(mask) & torch.ones(6, 6, dtype=torch.bool).tril(1).triu(-1), True),
            (lambda mask: ~key_mask(mask) * torch.finfo().min, True),
            (lambda mask: ~key_mask(mask) * torch.finfo().min + torch.eye(6), True),
            (lambda mask: torch.where(key_mask(mask) & (torch.eye(6) == 0), 0, torch.finfo().min), None),
            (lambda mask: ~key_mask(mask) * -2.0, False),
            (lambda mask: key_mask(mask) | (torch.arange(6) > 1), False),
        ],
        ids=["causal", "strict", "window", "added", "with a bias", "a blind query", "weak", "shows padding"],
    )
    def test_each_kind_of_attention_mask(self, tmp_path, packed, build, skips):
        ours = declared(tmp_path, plain := Encoder(attention_mask=build))
        tokens = assert_alike_for_each_mask(ours, plain, is_declared=True)
        assert skips is None or (packed[-1] == tokens) == skips

    def test_a_decoder_of_the_same_length_keeps_its_outputs(self, tmp_path):
        class Translator(nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder, self.q, self.kv, self.out = Layer(), *(nn.Linear(WIDTH, WIDTH) for _ in "qko")

            def forward(self, x, mask):
                sides = self.q(x.flip(1)), self.kv(self.encoder(x, key_mask(mask)))
                q, kv = (side.unflatten(-1, (HEADS, -1)).transpose(1, 2) for side in sides)
                mixed = F.scaled_dot_product_attention(q, kv, kv, attn_mask=key_mask(mask))
                return torch.cat([self.out(mixed.transpose(1, 2).flatten(2)), sides[0]], -1)

        assert_alike_for_each_mask(declared(tmp_path, plain := Translator()), plain)

    def test_a_real_token_that_a_second_mask_hides_as_a_key_is_computed(self, tmp_path, packed):
        class TwoMasks(Layer):
            def forward(self, x, is_context, mask):
                return super().forward(x, key_mask(is_context & mask))

        ours, mask = declared(tmp_path, plain := TwoMasks()), masks(3, 6)["right"]
        is_context = mask * (torch.arange(6) == 0)
        assert_alike_at_tokens(ours, plain, x=torch.randn(3, 6, WIDTH), is_context=is_context, mask=mask)
        assert packed == [mask.sum()]

    def test_outputs_that_share_memory_still_do(self, tmp_path):
        ours = declared(tmp_path, Encoder(head=lambda x, mask: (x, x[..., :4])))
        whole, part = ours(torch.randn(3, 6, WIDTH), masks(3, 6)["right"])
        whole.zero_()
        assert not part.any() and taken(ours)

    def test_one_query_head_for_several_key_heads(self, tmp_path):
        class OneQuery(Layer):
            def forward(self, x, mask):
                q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind(0)
                mixed = F.scaled_dot_product_attention(q[:, :1], k, v, attn_mask=key_mask(mask))
                return self.out(mixed.transpose(1, 2).flatten(2))

        assert_alike_for_each_mask(declared(tmp_path, plain := OneQuery()), plain, is_declared=True)

    def test_the_judge_cannot_take_the_original_for_code_that_makes_a_choice(self, tmp_path):
        class Watcher(Observer):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                return func(*args, **(kwargs or {}))

        ours = declared(tmp_path, Encoder(head=lambda x, mask: x[:, 0].argmax(1)))
        ours(*(call := (torch.randn(3, 6, WIDTH), masks(3, 6)["right"])))
        with Watcher(), pytest.raises(RuntimeError, match="cannot be fed the original's choices"):
            ours(*call)

    def test_the_recipe_is_left_out_without_the_declaration(self, tmp_path):
        declared(tmp_path, plain := Encoder())
        with pytest.warns(autokernel_ci.BindingWarning, match=r"apply\(model, unread_padding=True\)"):
            assert autokernel_ci.hits(autokernel_ci.apply(plain, root=tmp_path)) == {}

    @pytest.mark.parametrize("seed", range(8))
    def test_random_chains_of_ops(self, tmp_path, seed):
        """All sizes are 4, so that a dimension which is mistaken for another still fits."""
        draw = random.Random(seed)
        ops = [
            lambda x, a, b: x.transpose(a, b),
            lambda x, a, b: x.permute(3, 0, 1, 2),
            lambda x, a, b: x.softmax(a),
            lambda x, a, b: x + x.sum(a).unsqueeze(b) / 4,
            lambda x, a, b: torch.cat(x.chunk(2, a)[::-1], a),
            lambda x, a, b: torch.stack(x.unbind(a), b),
            lambda x, a, b: x * x[(*[slice(None)] * a, 1, None)],
            lambda x, a, b: x.reshape(16, 16).tanh().view(4, 4, 4, 4),
            lambda x, a, b: x + torch.arange(4.0).view(4, *[1] * a),
        ]
        steps = [(draw.choice(ops), *draw.choices(range(4), (1, 1, 4, 4), k=2)) for _ in range(5)]

        def chain(x, mask):
            x = x.view(4, 4, 4, 4)
            for op, a, b in steps:
                x = op(x, a, b)
            return x.reshape(4, 4, WIDTH)

        assert_alike_for_each_mask(
            declared(tmp_path, plain := Encoder(chain)), plain, (4, 4), is_declared=True
        )


SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 50}
CONFIGS = {
    "bert": transformers.BertConfig(intermediate_size=48, **SIZES),
    "qwen3": transformers.Qwen3Config(intermediate_size=48, num_key_value_heads=2, head_dim=8, **SIZES),
    "gpt2": transformers.GPT2Config(**SIZES),
}


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CONFIGS)
def test_stock_models_at_several_sizes(tmp_path, packed, compiled_graphs, name, device):
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.float16, 1e-2)
    plain = transformers.AutoModel.from_config(CONFIGS[name]).to(device, dtype)
    ours = declared(tmp_path, plain)
    for shape in (3, 7), (5, 11), (4, 70):
        ids, given = torch.randint(50, shape, device=device), masks(*shape, device)
        for kind in "left", "holes", "one token", "no padding", "an empty row", "right":
            assert_alike_at_tokens(ours, plain, tolerance, input_ids=ids, attention_mask=given[kind])
        assert packed[-2:] == [given["right"].sum()] * 2
    assert (taken(ours), len(compiled_graphs)) == (18, 2)
    assert_alike_at_tokens(ours, plain, tolerance, input_ids=ids)


@pytest.mark.parametrize("device", DEVICES)
def test_through_inductor_under_autocast(tmp_path, packed, device):
    ours = declared(tmp_path, plain := Encoder().to(device))
    for shape in (3, 7), (5, 11):
        x, given = torch.randn(*shape, WIDTH, device=device), masks(*shape, device)
        with torch.autocast(device, torch.bfloat16):
            for kind in "one token", "left":
                assert_alike_at_tokens(ours, plain, 3e-2, x=x, mask=given[kind])
                assert packed[-1] == given[kind].sum()
