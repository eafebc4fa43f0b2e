"""Builds a Hugging Face model, and inputs for it, from a config entry alone."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from autokernel_ci.project.config import WorkloadConfig
from autokernel_ci.runtime.device import named_dtype
from autokernel_ci.runtime.errors import CannotRun


def build_hub_model(entry: WorkloadConfig, folder: Path, device: torch.device) -> tuple[nn.Module, Any]:
    try:
        import transformers
    except ImportError as error:
        raise CannotRun(
            "`model` needs transformers: install autokernel-ci with its `models` extra"
        ) from error
    source = _source(entry, folder)
    is_narrow = device.type == "cuda" and not entry.autocast
    dtype = named_dtype(entry.dtype or ("bfloat16" if is_narrow else "float32"))
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    kind = kind or transformers.MODEL_MAPPING[type(config)]
    if entry.weights == "random":
        with device:
            model = kind._from_config(config, dtype=dtype)
    else:
        model = kind.from_pretrained(source, dtype=dtype).to(device)
    inputs = _inputs(model, entry, dtype, device)
    if entry.step == "train":
        inputs["labels"] = _labels(model, inputs, entry)
    return model, inputs


def _source(entry: WorkloadConfig, folder: Path) -> str:
    """A local folder if there is one, or else a name on the Hub."""
    assert entry.model is not None
    local = folder / Path(entry.model).expanduser()
    if not local.is_dir():
        if entry.model.startswith((".", "/", "~")):
            raise CannotRun(f"model: there is no folder {entry.model}")
        return entry.model
    if not (local / "config.json").is_file():
        raise CannotRun(f"model: the folder {entry.model} has no config.json")
    if entry.weights == "pretrained" and not any(
        path.suffix in (".safetensors", ".bin") for path in local.iterdir()
    ):
        raise CannotRun(
            f'model: the folder {entry.model} has no weights; add them, or set weights = "random"'
        )
    return str(local)


def _inputs(model: Any, entry: WorkloadConfig, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    config = model.config
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        shape = (
            entry.batch,
            getattr(config, "num_channels", 3),
            *((size, size) if isinstance(size, int) else size),
        )
        return {"pixel_values": torch.randn(shape, dtype=dtype, device=device)}
    if model.main_input_name != "input_ids":
        raise CannotRun(
            f"{entry.model} takes {model.main_input_name}; write a factory that builds its inputs"
        )
    limit = getattr(config, "max_position_embeddings", None) or entry.length
    if entry.length > limit and "length" in entry.model_fields_set:
        raise CannotRun(f"length = {entry.length}, but {entry.model} takes at most {limit} tokens")
    shape = (entry.batch, min(entry.length, limit))
    tokens = torch.randint(config.get_text_config().vocab_size, shape, device=device)
    return {"input_ids": tokens} | (
        {"decoder_input_ids": tokens.roll(1, 1)} if config.is_encoder_decoder else {}
    )


def _labels(model: Any, inputs: dict[str, Any], entry: WorkloadConfig) -> torch.Tensor:
    with torch.no_grad():
        logits = getattr(model.eval()(**inputs), "logits", None)
    if logits is None:
        raise CannotRun(f"{entry.model} has no head with a loss; write a factory for its train step")
    return torch.randint(logits.shape[-1], logits.shape[:-1], device=logits.device)
