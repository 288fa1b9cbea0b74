"""Small, seeded configurations of well-known architectures, with inputs and a loss.

``model, inputs = build(name)`` gives both on the CPU, without dropout. ``model(**inputs)`` has
``.logits`` and ``.loss``. transformers is imported only for its own models.
"""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 96
CLASSES = 5
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


class Output(NamedTuple):
    logits: torch.Tensor
    loss: torch.Tensor


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16, padding_idx=0)
        self.recurrent = kind(16, 24, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(48, CLASSES)

    def forward(self, input_ids, labels):
        logits = self.head(self.recurrent(self.embedding(input_ids))[0])
        return Output(logits, functional.cross_entropy(logits.flatten(0, 1), labels.flatten()))


def _block(before, after):
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1, bias=False),
        nn.BatchNorm2d(after),
        nn.ReLU(inplace=True),
        nn.Conv2d(after, after, 3, padding=1),
        nn.GroupNorm(2, after),
        nn.SiLU(),
    )


class UNet(nn.Module):
    """Goes up once by a transposed convolution and once by interpolation."""

    def __init__(self):
        super().__init__()
        self.top, self.middle, self.bottom = _block(3, 8), _block(8, 16), _block(16, 32)
        self.widen = nn.ConvTranspose2d(32, 16, 2, stride=2)
        self.middle_up, self.top_up = _block(32, 16), _block(24, 8)
        self.head = nn.Conv2d(8, CLASSES, 1)

    def forward(self, pixel_values, labels):
        top = self.top(pixel_values)
        middle = self.middle(functional.max_pool2d(top, 2))
        bottom = self.bottom(functional.avg_pool2d(middle, 2))
        middle = self.middle_up(torch.cat([middle, self.widen(bottom)], 1))
        widened = functional.interpolate(middle, scale_factor=2, mode="bilinear")
        logits = self.head(self.top_up(torch.cat([top, widened], 1)))
        return Output(logits, functional.cross_entropy(logits, labels))


def _transformer(class_name, **settings):
    import transformers

    architecture = getattr(transformers, class_name)
    return architecture(architecture.config_class(**settings))


def _tokens(length):
    return torch.randint(3, VOCABULARY, (2, length))


def _text():
    """The second row is padded on the left."""
    mask = torch.ones(2, 10, dtype=torch.int64)
    mask[1, :3] = 0
    ids = _tokens(10) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(CLASSES, (4,))}


def _gpt2():
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32}
    return _transformer("GPT2LMHeadModel", **sizes, **no_dropout, **TOKENS), _text()


def _llama():
    """SmolLM2's architecture: grouped queries and a tied head."""
    model = _transformer(
        "LlamaForCausalLM",
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        **TOKENS,
    )
    return model, _text()


def _distilbert():
    sizes = {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2}
    no_dropout = {"dropout": 0.0, "attention_dropout": 0.0}
    return _transformer("DistilBertForMaskedLM", **sizes, **no_dropout, **TOKENS), _text()


def _t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    model = _transformer(
        "T5ForConditionalGeneration", **sizes, dropout_rate=0.0, decoder_start_token_id=0, **TOKENS
    )
    return model, {**_text(), "labels": _tokens(6)}


def _vit():
    model = _transformer(
        "ViTForImageClassification",
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=32,
        patch_size=8,
        num_labels=CLASSES,
    )
    return model, _images()


def _resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}
    return _transformer("ResNetForImageClassification", **sizes, num_labels=CLASSES), _images()


def _whisper():
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    model = _transformer(
        "WhisperForConditionalGeneration",
        d_model=32,
        num_mel_bins=8,
        max_source_positions=16,
        max_target_positions=32,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        **TOKENS,
    )
    return model, {"input_features": torch.randn(2, 8, 32), "labels": _tokens(6)}


def _tagger(kind):
    return Tagger(kind), {"input_ids": _tokens(7), "labels": torch.randint(CLASSES, (2, 7))}


def _unet():
    labels = torch.randint(CLASSES, (2, 16, 16))
    return UNet(), {"pixel_values": torch.randn(2, 3, 16, 16), "labels": labels}


def _painted(classes, size):
    """Noisy images of patches, each in the colour of its class."""
    patches = functional.interpolate(torch.randn(CLASSES, 3)[classes].movedim(-1, 1), size)
    return (patches + torch.randn(patches.shape) / 2).contiguous()


def _smooth(model):
    """With SiLU for ReLU, and labels that the images show, half precision can be judged.

    Rounding switches a ReLU near zero on or off, and with random labels a gradient is only what
    is left when its terms cancel. The CPU's own bfloat16 gradients are then 10% off, or more.
    """
    for parent in model.modules():
        for name, child in parent.named_children():
            if isinstance(child, nn.ReLU):
                setattr(parent, name, nn.SiLU())
    return model


def _smooth_resnet():
    labels, corners = torch.arange(8) % CLASSES, torch.randint(CLASSES, (CLASSES, 2, 2))
    return _smooth(_resnet()[0]), {"pixel_values": _painted(corners[labels], 64), "labels": labels}


def _smooth_unet():
    corners = torch.randint(CLASSES, (2, 2, 2))
    labels = corners.repeat_interleave(16, 1).repeat_interleave(16, 2)
    return _smooth(UNet()), {"pixel_values": _painted(corners, 32), "labels": labels}


_BUILDERS = {
    "gpt2": _gpt2,
    "llama": _llama,
    "distilbert": _distilbert,
    "t5": _t5,
    "vit": _vit,
    "resnet": _resnet,
    "whisper": _whisper,
    "lstm": lambda: _tagger(nn.LSTM),
    "gru": lambda: _tagger(nn.GRU),
    "unet": _unet,
    "smooth_resnet": _smooth_resnet,
    "smooth_unet": _smooth_unet,
}
NAMES = tuple(_BUILDERS)
WITH_RELU = ("t5", "resnet", "unet")
GENERATING = ("gpt2", "llama", "t5", "whisper")


def build(name):
    """The model in training mode, and its keyword arguments."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, inputs = _BUILDERS[name]()
    return model.train(), inputs
