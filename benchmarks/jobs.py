"""Nine jobs as users run them, with random weights. They need `peft` and `diffusers`.

`tiny` shrinks a model and its inputs, for a trial on a CPU.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import nn

import autokernel_ci
from benchmarks.workloads import TINY_CONFIG, TINY_SHAPE, bert, llama_1b, with_loss

Batch = dict[str, Any]

# Each job's entry under [tool.autokernel.workloads].
JOBS: dict[str, dict[str, Any]] = {
    "chat": {"factory": "benchmarks.jobs:chat"},
    "chat16": {"factory": "benchmarks.jobs:chat16"},
    "embed": {"factory": "benchmarks.jobs:embed", "unread-padding": True},
    "lora": {"factory": "benchmarks.jobs:lora_finetune", "step": "train", "outputs": ["loss"]},
    "moe": {"factory": "benchmarks.jobs:moe", "step": "train", "outputs": ["loss"]},
    "t5": {"factory": "benchmarks.jobs:t5"},
    "swin": {"factory": "benchmarks.jobs:swin"},
    "vae": {"factory": "benchmarks.jobs:vae"},
    "dit": {"factory": "benchmarks.jobs:dit"},
}


def chat(device: torch.device, tiny: bool = False) -> tuple[Callable[..., Any], list[Batch]]:
    """Llama 1B answers three prompts in turn, with 64 tokens each."""
    model: Any = llama_1b(device, tiny)
    return model.generate, [_request([length], device, tiny) for length in (701, 212, 37)]


def chat16(device: torch.device, tiny: bool = False) -> tuple[Callable[..., Any], Batch]:
    """Llama 1B answers sixteen prompts at once, padded on the left."""
    model: Any = llama_1b(device, tiny)
    lengths = [random.Random(seed).randint(30, 500) for seed in range(16)]
    return model.generate, _request(lengths, device, tiny)


def embed(device: torch.device, tiny: bool = False) -> tuple[nn.Module, list[Batch]]:
    """BERT on four batches of 128 texts, in which about two thirds of the tokens are padding."""
    model, rng, batches = bert(device, tiny), random.Random(0), []
    for mean in 4.6, 4.4, 4.2, 4.0:
        lengths = [min(8 + int(rng.lognormvariate(mean, 0.6)), 512) for _ in range(128)]
        batches.append(_padded(_shortened(lengths[:3]) if tiny else lengths, device))
    return model, batches


def lora(device: torch.device, tiny: bool = False) -> tuple[nn.Module, list[Batch]]:
    """Adapters of rank 16 on every linear layer of Llama 1B, and three padded batches of eight."""
    import peft

    adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    model, rng, batches = peft.get_peft_model(llama_1b(device, tiny), adapters).train(), random.Random(0), []
    for longest in 896, 640, 400:
        lengths = [longest, *(rng.randint(longest // 4, longest) for _ in range(7))]
        batch = _padded(_shortened(lengths) if tiny else lengths, device)
        labels = torch.where(batch["attention_mask"].bool(), batch["input_ids"], -100)
        batches.append(batch | {"labels": labels, "use_cache": False})
    return model, batches


def lora_finetune(device: torch.device, tiny: bool = False) -> autokernel_ci.Workload:
    """`lora`, with a step of AdamW after each batch."""
    model, batches = lora(device, tiny)
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(adapters, lr=1e-5, fused=True)
    for weight in adapters:
        weight.grad = torch.zeros_like(weight)
    optimiser.step()  # allocates its state, which each timed step would otherwise do again
    optimiser.zero_grad()

    def step(**batch: Any) -> dict[str, torch.Tensor]:
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**batch)["loss"]
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return {"loss": loss.detach()}

    return autokernel_ci.Workload(model=model, step=step, inputs=batches)


def moe(device: torch.device, tiny: bool = False) -> tuple[nn.Module, Batch]:
    """Trains four of OLMoE's layers, in which each token goes to 8 of 64 experts."""
    sizes = {
        "num_hidden_layers": 4,
        "hidden_size": 2048,
        "intermediate_size": 1024,
        "num_attention_heads": 16,
    }
    experts, chosen = (8, 2) if tiny else (64, 8)
    config = transformers.OlmoeConfig(
        **(TINY_CONFIG if tiny else sizes), num_experts=experts, num_experts_per_tok=chosen
    )
    model = _build(transformers.AutoModelForCausalLM, config, device).train()
    return with_loss(model, TINY_SHAPE if tiny else (4, 1024), device)


def t5(device: torch.device, tiny: bool = False) -> tuple[nn.Module, Batch]:
    """Eight layers of the text encoder of image pipelines, at T5-large's width."""
    layers, width, hidden, heads = (2, 64, 96, 2) if tiny else (8, 1024, 2816, 16)
    config = transformers.T5Config(
        num_layers=layers, d_model=width, d_ff=hidden, num_heads=heads, feed_forward_proj="gated-gelu"
    )
    model = _build(transformers.AutoModelForTextEncoding, config, device)
    return model, {"input_ids": torch.randint(5, 1000, TINY_SHAPE if tiny else (32, 512), device=device)}


def swin(device: torch.device, tiny: bool = False) -> tuple[nn.Module, Batch]:
    """Swin at the base model's width, with twelve blocks, on 128 images."""
    width, depths, images, side = (16, [2, 2], 2, 56) if tiny else (128, [2, 2, 6, 2], 128, 224)
    heads = [4, 8, 16, 32][: len(depths)]
    config = transformers.SwinConfig(embed_dim=width, depths=depths, num_heads=heads, image_size=side)
    model = _build(transformers.AutoModel, config, device)
    return model, {"pixel_values": torch.randn(images, 3, side, side, dtype=torch.bfloat16, device=device)}


def vae(device: torch.device, tiny: bool = False) -> tuple[nn.Module, tuple[torch.Tensor]]:
    """Stable Diffusion's decoder makes two images of 512 pixels."""
    import diffusers

    torch.backends.cudnn.benchmark = True
    channels, side = ((32, 32), 4) if tiny else ((128, 256, 512, 512), 64)
    with device:
        autoencoder = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * len(channels),
            up_block_types=["UpDecoderBlock2D"] * len(channels),
            block_out_channels=channels,
            layers_per_block=2,
        )
        latents = torch.randn(2, 4, side, side, dtype=torch.bfloat16)
    return autoencoder.decoder.to(torch.bfloat16).eval(), (latents,)


def dit(device: torch.device, tiny: bool = False) -> tuple[nn.Module, Batch]:
    """One denoising step of eight PixArt blocks at 512 pixels, for two prompts and their two empty ones."""
    import diffusers

    layers, side, caption = (2, 8, 32) if tiny else (8, 64, 4096)
    narrow = {"num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": 32} if tiny else {}
    with device:
        model = diffusers.PixArtTransformer2DModel(
            num_layers=layers,
            sample_size=side,
            caption_channels=caption,
            use_additional_conditions=False,
            **narrow,
        )
        inputs = {
            "hidden_states": torch.randn(4, 4, side, side, dtype=torch.bfloat16),
            "encoder_hidden_states": torch.randn(4, 120, caption, dtype=torch.bfloat16),
            "encoder_attention_mask": (torch.arange(120) < torch.tensor([[1], [1], [34], [77]])).long(),
            "timestep": torch.full((4,), 500),
        }
    return model.to(device, torch.bfloat16).eval(), inputs | {"return_dict": False}


def _build(auto_class: Any, config: Any, device: torch.device) -> nn.Module:
    with device:
        return auto_class.from_config(config, dtype=torch.bfloat16).eval()


def _request(lengths: Sequence[int], device: torch.device, tiny: bool) -> Batch:
    prompts = _padded(_shortened(lengths) if tiny else lengths, device)
    answer = dict.fromkeys(["min_new_tokens", "max_new_tokens"], 4 if tiny else 64)
    on_the_left = {name: tensor.flip(1) for name, tensor in prompts.items()}
    return on_the_left | answer | {"do_sample": False, "pad_token_id": 0}


def _padded(lengths: Sequence[int], device: torch.device) -> Batch:
    """Texts of these lengths, padded on the right."""
    is_token = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(device)
    ids = torch.randint(5, 1000, is_token.shape, device=device) * is_token
    return {"input_ids": ids, "attention_mask": is_token.long()}


def _shortened(lengths: Sequence[int]) -> list[int]:
    return [2 + length // 32 for length in lengths]
