"""Small models with random weights, each with a batch."""

import torch
import transformers
from torch import nn

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 56}


def mlp():
    return nn.Sequential(nn.Linear(12, 20), nn.GELU(), nn.LayerNorm(20), nn.Linear(20, 5))


def vit():
    config = transformers.ViTConfig(**SIZES, image_size=24, patch_size=6, num_labels=7)
    batch = {"pixel_values": torch.randn(4, 3, 24, 24), "labels": torch.randint(7, (4,))}
    return transformers.ViTForImageClassification(config), batch
