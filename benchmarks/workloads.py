"""Stock `transformers` models with random weights: this repository's own workloads.

`tiny` shrinks a model and its inputs, for a trial on a CPU. `shape` is another batch and length.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

Shape = tuple[int, int]
TINY_SHAPE = (2, 16)
TINY_CONFIG: dict[str, Any] = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "vocab_size": 1024,
    "initializer_range": 0.1,  # at the usual 0.02, so narrow a layer's attention is lost in rounding
}


def llama_1b(device: torch.device, tiny: bool = False) -> nn.Module:
    sizes = {
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "vocab_size": 128256,
    }
    config = transformers.LlamaConfig(
        **(TINY_CONFIG if tiny else sizes), num_key_value_heads=2 if tiny else 8, tie_word_embeddings=True
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def llama_prefill(
    device: torch.device, tiny: bool = False, shape: Shape | None = None
) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    model = llama_1b(device, tiny)
    return model, {"input_ids": _tokens(model, shape or (TINY_SHAPE if tiny else (4, 2048)), device)}


def llama_train(device: torch.device, tiny: bool = False) -> tuple[nn.Module, dict[str, Any]]:
    return with_loss(llama_1b(device, tiny).train(), TINY_SHAPE if tiny else (4, 2048), device)


def llama_decode(
    device: torch.device, tiny: bool = False
) -> tuple[nn.Module, dict[str, Any], Callable[[], None]]:
    """One token, which takes the last place of a static cache of 1,024."""
    model, position = llama_1b(device, tiny), 15 if tiny else 1023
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


def gpt2(
    device: torch.device, tiny: bool = False, shape: Shape | None = None
) -> tuple[nn.Module, dict[str, Any]]:
    config = transformers.GPT2Config(**(TINY_CONFIG if tiny else {}))
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.loss_type = "ForCausalLM"  # the default, without the warning that splits a compiled graph
    return with_loss(model.eval(), shape or (TINY_SHAPE if tiny else (8, 1024)), device)


def bert(device: torch.device, tiny: bool = False) -> nn.Module:
    config = transformers.BertConfig(**(TINY_CONFIG if tiny else {}))
    with device:
        return transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def bert_base(
    device: torch.device, tiny: bool = False, shape: Shape | None = None
) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    model = bert(device, tiny)
    return model, {"input_ids": _tokens(model, shape or (TINY_SHAPE if tiny else (32, 512)), device)}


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


def _tokens(model: Any, shape: Shape, device: torch.device) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, shape, device=device)


def with_loss(model: nn.Module, shape: Shape, device: torch.device) -> tuple[nn.Module, dict[str, Any]]:
    ids = _tokens(model, shape, device)
    return model, {"input_ids": ids, "labels": ids, "use_cache": False}
