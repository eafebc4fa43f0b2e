"""Small stock `transformers` models with random weights, as workload factories."""

import torch
import transformers as hf

DECODER = {
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
}
ENCODER = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 2, "num_attention_heads": 4}


def tokens(device, vocabulary=300, shape=(3, 24)):
    return torch.randint(vocabulary, shape, device=device)


def with_loss(model, device):
    ids = tokens(device)
    return model.to(device).eval(), {"input_ids": ids, "labels": ids}


def llama(device):
    return with_loss(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), device)


def llama_bf16(device):
    model, inputs = llama(device)
    return model.bfloat16(), inputs


def qwen2(device):
    return with_loss(hf.Qwen2ForCausalLM(hf.Qwen2Config(**DECODER)), device)


def gemma(device):
    return with_loss(hf.GemmaForCausalLM(hf.GemmaConfig(**DECODER, head_dim=16)), device)


def gpt2(device):
    config = hf.GPT2Config(n_layer=4, n_embd=128, n_head=4, vocab_size=1024, bos_token_id=0, eos_token_id=0)
    return hf.GPT2LMHeadModel(config).to(device).eval(), {"input_ids": tokens(device, 1024, (8, 256))}


def bert(device):
    return hf.BertModel(hf.BertConfig(**ENCODER, vocab_size=300)).to(device).eval(), (tokens(device),)


def t5(device):
    config = hf.T5Config(d_model=64, d_ff=176, d_kv=16, num_layers=2, num_heads=4, vocab_size=300)
    inputs = {"input_ids": tokens(device), "decoder_input_ids": tokens(device, shape=(3, 9))}
    return hf.T5ForConditionalGeneration(config).to(device).eval(), inputs


def vit(device):
    model = hf.ViTModel(hf.ViTConfig(**ENCODER, image_size=32, patch_size=8))
    return model.to(device).eval(), (torch.randn(3, 3, 32, 32, device=device),)


def resnet(device):
    model = hf.ResNetModel(hf.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 2]))
    return model.to(device).eval(), (torch.randn(3, 3, 32, 32, device=device),)


def padded_bert(device):
    model, (ids,) = bert(device)
    lengths = torch.tensor([[24], [17], [5]], device=device)
    return model, {"input_ids": ids, "attention_mask": torch.arange(24, device=device) < lengths}
