"""Jobs as users run them, with random weights. They need `peft` and `diffusers`."""

import random
from typing import Any

import torch
from torch import nn

from benchmarks.workloads import llama_1b


def lora(device: torch.device) -> tuple[nn.Module, list[dict[str, Any]]]:
    """Adapters of rank 16 on every linear layer of Llama 1B, and three padded batches of eight."""
    import peft

    adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    model, rng, batches = peft.get_peft_model(llama_1b(device), adapters).train(), random.Random(0), []
    for longest in 896, 640, 400:
        lengths = torch.tensor([longest, *(rng.randint(longest // 4, longest) for _ in range(7))])
        is_token = (torch.arange(longest) < lengths[:, None]).to(device)
        ids = torch.randint(5, 1000, is_token.shape, device=device) * is_token
        labels = torch.where(is_token, ids, -100)
        batches.append(
            {"input_ids": ids, "attention_mask": is_token.long(), "labels": labels, "use_cache": False}
        )
    return model, batches


def dit(device: torch.device) -> tuple[nn.Module, dict[str, Any]]:
    """One denoising step of eight PixArt blocks at 512 pixels, for two prompts and their two empty ones."""
    import diffusers

    with device:
        model = diffusers.PixArtTransformer2DModel(
            num_layers=8, sample_size=64, caption_channels=4096, use_additional_conditions=False
        )
        inputs = {
            "hidden_states": torch.randn(4, 4, 64, 64, dtype=torch.bfloat16),
            "encoder_hidden_states": torch.randn(4, 120, 4096, dtype=torch.bfloat16),
            "encoder_attention_mask": (torch.arange(120) < torch.tensor([[1], [1], [34], [77]])).long(),
            "timestep": torch.full((4,), 500),
        }
    return model.to(device, torch.bfloat16).eval(), inputs | {"return_dict": False}
