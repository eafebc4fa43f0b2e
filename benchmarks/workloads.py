"""Stock `transformers` models with random weights: this repository's own workloads."""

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
