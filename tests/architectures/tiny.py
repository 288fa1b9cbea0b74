"""A tiny, seeded model of any transformers architecture, with a padded batch for it.

Every setting is shrunk by a rule on its name. No architecture has a rule of its own: one that the
rules do not fit fails on the CPU, and is left out.
"""

import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 30_000_000
VOCABULARY = 128
LENGTH = 16
#: The first pattern that matches a setting's name gives the largest value that it may keep.
LIMITS = {
    r"image_embedding_size": 4,  # in patches
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(.*_)?(num_key_value_heads|num_kv_heads)": 2,
    r"(.*_)?(attention_heads|n_heads?|num_heads)": 4,
    r"(.*_)?(head_dim|d_kv|d_head|kv_channels|head_size|rotary_dim)": 16,
    r"(.*_)?(num_experts_per_tok|top_k_experts|moe_topk|moe_k|num_selected_experts)": 2,
    r"(.*_)?experts": 4,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"(.*_)?(layers?|depth|num_blocks)": 2,
    r"(.*_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|d_ff|dff|[dn]_inner|mlp_dim)": 96,
    r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|embedding_size|emb_dim|hidden_dim)|dim": 64,
    r"(.*_)?(lora_rank|projection_dim|state_size|d_state)": 16,
    r"(.*_)?(image_size|sliding_window)": 64,
    r"output_channels": 64,
    r"num_pos_feats": 32,  # half of the hidden size
}
#: Lists with an entry for each layer.
PER_LAYER = r"(.*_)?layer_types|layers_block_type|no_rope_layers|layer_rope_theta"


def names():
    return sorted(
        {*modeling_auto.MODEL_MAPPING_NAMES, *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    )


def _shrunk(settings, limits):
    small = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            value = _shrunk(value, limits)
        elif type(value) is int and re.fullmatch(r".*token_(id|index)|.*_idx?", str(name)):
            value = value if value < VOCABULARY else VOCABULARY - 1 - value % 16
        elif type(value) is int:
            found = (most for pattern, most in limits.items() if re.fullmatch(pattern, str(name)))
            value = min(value, next(found, value))
        elif name == "depths" and isinstance(value, list | tuple):
            value = [min(depth, 2) if type(depth) is int else depth for depth in value]
        elif name == "image_size" and isinstance(value, list | tuple):
            value = [_shrunk({name: side}, limits)[name] for side in value]
        small[name] = value
    for name, value in small.items():
        if re.fullmatch(PER_LAYER, str(name)) and isinstance(value, list | tuple) and value:
            # One layer of each kind, as far as there are layers.
            kinds = [*dict.fromkeys(value), *value]
            small[name] = kinds[: small.get("num_hidden_layers", 2)]
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small.get("num_attention_heads")
        small.pop("qk_head_dim", None)
    return small


def _setting(config, name, default, part=""):
    for each in (getattr(config, f"{part}_config", None), config):
        if (value := getattr(each, name, None)) is not None:
            return value
    return default


def _inputs(model):
    config, takes = model.config, inspect.signature(model.forward).parameters
    inputs = {}
    if "input_ids" in takes:
        mask = torch.ones(2, LENGTH, dtype=torch.int64)
        mask[1, -5:] = 0
        inputs = {"input_ids": torch.randint(4, 24, mask.shape), "attention_mask": mask}
    generates = "input_ids" in takes and hasattr(model, "language_model")
    if "pixel_values" in takes and not generates:
        size = _setting(config, "image_size", 64, "vision")
        size = [size, size] if isinstance(size, int) else size
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        channels = _setting(config, "num_channels", 3, "vision")
        inputs["pixel_values"] = torch.randn(2, *frames, channels, *size)
    if "input_values" in takes:
        mask = torch.ones(2, 4000, dtype=torch.int64)
        mask[1, -900:] = 0
        inputs |= {"input_values": torch.randn(mask.shape), "attention_mask": mask}
    if "input_features" in takes and "input_ids" not in takes:
        length = 2 * _setting(config, "max_source_positions", 32)
        inputs["input_features"] = torch.randn(2, _setting(config, "num_mel_bins", 80), length)
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(4, 24, (2, 6))
    return {name: value for name, value in inputs.items() if name in takes}


def _without(*words):
    return {rule: most for rule, most in LIMITS.items() if not any(w in rule for w in words)}


WIDTHS = "hidden_size", "output_", "_pos_", "heads", "head_dim", "lora_rank"
#: Tried in turn, since some architectures tie one setting to another.
SHRINKINGS = [
    LIMITS,
    _without("image_"),
    _without("layers", "head_dim"),
    _without(*WIDTHS),
    _without("image_", *WIDTHS),
]


def build(name, shrinking):
    """The model in evaluation mode, which leaves dropout out, and its keyword arguments."""
    kind = transformers.CONFIG_MAPPING[name]
    config = kind.from_dict(_shrunk(kind().to_dict(), SHRINKINGS[shrinking]))
    has_base = name in modeling_auto.MODEL_MAPPING_NAMES
    auto = transformers.AutoModel if has_base else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        outline = auto.from_config(config)
    size = sum(each.numel() for each in (*outline.parameters(), *outline.buffers()))
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.default_generator.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():
            # Biases and position tables start at zero, where losing them would not show.
            if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
                weight += 0.1 * torch.randn(weight.shape)
    return model, _inputs(model)
