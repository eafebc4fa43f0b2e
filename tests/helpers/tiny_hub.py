"""Tiny models in folders that are named like those on the Hub, so that the docs' examples load them."""

import string

import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WIDTHS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def _tokenizer(**options):
    words = ["[PAD]", "[UNK]", "[END]", *string.ascii_letters]
    inner = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [], unk_token="[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.post_processor = processors.TemplateProcessing(single="$A [END]", special_tokens=[("[END]", 2)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]", eos_token="[END]", **options)


def chat(folder):
    folder /= "HuggingFaceTB/SmolLM2-135M-Instruct"
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, pad_token_id=0, **WIDTHS)).save_pretrained(folder)
    options = {"chat_template": "{{ messages[0].content }}", "model_input_names": ["input_ids"]}
    _tokenizer(**options).save_pretrained(folder)


finetune = chat


def embed(folder):
    folder /= "sentence-transformers/all-MiniLM-L6-v2"
    hf.BertModel(hf.BertConfig(vocab_size=64, **WIDTHS)).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)


def images(folder):
    import diffusers

    blocks = {"block_out_channels": (32,), "layers_per_block": 1, "norm_num_groups": 4, "sample_size": 8}
    unet = diffusers.UNet2DConditionModel(
        down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], cross_attention_dim=32, **blocks
    )
    folder /= "stabilityai/sd-turbo"
    parts = {
        "unet": unet,
        "vae": diffusers.AutoencoderKL(**blocks),
        "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        "text_encoder": hf.CLIPTextModel(hf.CLIPTextConfig(vocab_size=64, eos_token_id=2, **WIDTHS)),
        "tokenizer": _tokenizer(model_max_length=8),
    }
    absent = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    diffusers.StableDiffusionPipeline(**parts, **absent).save_pretrained(folder)
