"""Stock `transformers` models with random weights: this repository's own workloads."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn


def llama_1b(device: torch.device) -> nn.Module:
    config = transformers.LlamaConfig(
        num_hidden_layers=16,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=True,
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def llama_prefill(device: torch.device) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    return llama_1b(device), {"input_ids": torch.randint(128256, (4, 2048), device=device)}


def llama_train(device: torch.device) -> tuple[nn.Module, dict[str, Any]]:
    return _with_loss(llama_1b(device).train(), (4, 2048), device)


def llama_decode(device: torch.device) -> tuple[nn.Module, dict[str, Any], Callable[[], None]]:
    """One token, which takes the last place of a static cache of 1,024."""
    model, position = llama_1b(device), 1023
    config: Any = model.config
    cache = transformers.StaticCache(config=config, max_cache_len=position + 1)
    shape = (2, 1, config.num_key_value_heads, position, config.head_dim)
    for index in range(config.num_hidden_layers):
        cache.update(*torch.randn(shape, dtype=torch.bfloat16, device=device), index)

    def reset() -> None:
        """In place, as a CUDA graph holds the addresses. The place is cleared, so a lost write shows."""
        for layer in cache.layers:
            layer.cumulative_length.fill_(position)
            layer.keys[:, :, position].zero_()
            layer.values[:, :, position].zero_()

    return model, {"input_ids": _tokens(model, (1, 1), device), "past_key_values": cache}, reset


def gpt2(device: torch.device) -> tuple[nn.Module, dict[str, Any]]:
    with device:
        model = transformers.AutoModelForCausalLM.from_config(transformers.GPT2Config(), dtype=torch.bfloat16)
    model.loss_type = "ForCausalLM"  # the default, without the warning that splits a compiled graph
    return _with_loss(model.eval(), (8, 1024), device)


def bert_base(device: torch.device) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    with device:
        model = transformers.AutoModel.from_config(transformers.BertConfig(), dtype=torch.bfloat16)
    return model.eval(), {"input_ids": _tokens(model, (32, 512), device)}


def qwen3(device: torch.device) -> tuple[nn.Module, dict[str, Any]]:
    """The 0.6B shape. It and the ViT played no part in tuning."""
    config = transformers.Qwen3Config(
        num_hidden_layers=28,
        hidden_size=1024,
        intermediate_size=3072,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval(), {"input_ids": _tokens(model, (4, 1536), device), "use_cache": False}


def vit_base(device: torch.device) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    with device:
        model = transformers.AutoModel.from_config(transformers.ViTConfig(), dtype=torch.bfloat16)
    return model.eval(), {"pixel_values": torch.randn(128, 3, 224, 224, dtype=torch.bfloat16, device=device)}


def _tokens(model: Any, shape: tuple[int, int], device: torch.device) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, shape, device=device)


def _with_loss(
    model: nn.Module, shape: tuple[int, int], device: torch.device
) -> tuple[nn.Module, dict[str, Any]]:
    ids = _tokens(model, shape, device)
    return model, {"input_ids": ids, "labels": ids, "use_cache": False}
