"""Small PyTorch networks with random weights, for the tests of `torch.compile` and of exported programs."""

import torch
import transformers
from torch import nn

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def agree(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * float(expected.max() - expected.min()))


def small():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1])
    return transformers.ResNetForImageClassification(config).eval(), {"pixel_values": torch.randn(2, 3, 40, 40)}


def vit():
    config = transformers.ViTConfig(image_size=32, patch_size=8, **SIZES)
    return transformers.ViTForImageClassification(config).eval(), {"pixel_values": torch.randn(2, 3, 32, 32)}


def bert():
    mask = (torch.arange(9) < torch.tensor([[9], [5]])).long()
    inputs = {"input_ids": torch.randint(99, (2, 9)), "attention_mask": mask}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=99, **SIZES)).eval(), inputs


TRANSFORMERS = [resnet, vit, bert]
