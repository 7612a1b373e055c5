"""Export small copies of common architectures, with random weights and fixed shapes.

    python scripts/zoo.py [NAME ...]

They serve for counting graphs. Most are exported in both ways that PyTorch offers: by tracing at
opset 17, as NAME.17, and by torch.export at opset 20, as NAME.20. Files go beside the corpus.
"""

from __future__ import annotations

import os
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import corpus

FOLDER = corpus.CACHE / "zoo"
_STACK = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)  # noqa: C408
_TEXT = _STACK | {"vocab_size": 128}
_STAGES = {"hidden_sizes": [16, 16, 32, 32], "depths": [1, 1, 1, 1]}
_BACKBONE = _STAGES | {"embedding_size": 16}
_HEADS = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 64))
} | {"d_model": 32}
_WAVES = _STACK | {
    "conv_dim": [16] * 3,
    "conv_stride": [5, 2, 2],
    "conv_kernel": [10, 3, 3],
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}


@dataclass(frozen=True)
class Architecture:
    kind: str
    module: str  # a class of transformers
    config: dict[str, Any]


ZOO = {
    "resnet": Architecture("CNN", "ResNetForImageClassification", _BACKBONE),
    "mobilenet_v2": Architecture(
        "CNN", "MobileNetV2ForImageClassification", {"depth_multiplier": 0.35}
    ),
    "convnext_v2": Architecture("CNN", "ConvNextV2ForImageClassification", _STAGES),
    "vit": Architecture("ViT", "ViTForImageClassification", _STACK | {"image_size": 64}),
    "swin": Architecture(
        "ViT",
        "SwinForImageClassification",
        {
            "image_size": 64,
            "embed_dim": 16,
            "depths": [2, 2],
            "num_heads": [2, 2],
            "window_size": 4,
        },
    ),
    "segformer": Architecture(
        "ViT",
        "SegformerForSemanticSegmentation",
        _STAGES | {"num_attention_heads": [1, 1, 2, 2], "decoder_hidden_size": 16},
    ),
    "detr": Architecture(
        "detector",
        "DetrForObjectDetection",
        _HEADS | {"num_queries": 8, "backbone_config": _BACKBONE | {"model_type": "resnet"}},
    ),
    "rt_detr": Architecture(
        "detector",
        "RTDetrForObjectDetection",
        _HEADS
        | {
            "num_queries": 8,
            "encoder_layers": 1,
            "encoder_hidden_dim": 32,
            "encoder_in_channels": [16, 32, 32],
            "decoder_in_channels": [32] * 3,
            "backbone_config": _BACKBONE
            | {"model_type": "rt_detr_resnet", "out_indices": [2, 3, 4]},
        },
    ),
    "whisper": Architecture(
        "speech",
        "models.whisper.modeling_whisper.WhisperEncoder",
        _HEADS | {"max_source_positions": 32},
    ),
    "wav2vec2": Architecture("speech", "Wav2Vec2ForCTC", _WAVES),
    "conformer": Architecture("speech", "Wav2Vec2ConformerModel", _WAVES),
    "bert": Architecture("encoder", "BertModel", _TEXT),
    "deberta_v2": Architecture(
        "encoder",
        "DebertaV2Model",
        _TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    ),
    "t5": Architecture(
        "encoder",
        "T5EncoderModel",
        {"vocab_size": 128, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2},
    ),
    "xlnet": Architecture(
        "encoder",
        "XLNetModel",
        {"vocab_size": 128, "d_model": 32, "n_layer": 2, "n_head": 2, "d_inner": 64},
    ),
    "gpt2": Architecture(
        "decoder", "GPT2LMHeadModel", {"vocab_size": 128, "n_embd": 32, "n_layer": 2, "n_head": 2}
    ),
    "llama": Architecture("decoder", "LlamaForCausalLM", _TEXT | {"num_key_value_heads": 1}),
    "bloom": Architecture(
        "decoder",
        "BloomForCausalLM",
        {"vocab_size": 128, "hidden_size": 32, "n_layer": 2, "n_head": 2},
    ),
}


def sample(name: str, index: int = 0) -> corpus.Feed:
    """Random inputs. A text's last tokens are padding."""
    rng, family = np.random.default_rng(index), name.partition(".")[0]
    if ZOO[family].kind in ("encoder", "decoder"):
        mask = np.arange(16) < 16 - index % 4
        return {
            "input_ids": rng.integers(3, 128, (1, 16)),
            "attention_mask": mask[None].astype(int),
        }
    if family == "whisper":
        return {"input_features": rng.standard_normal((1, 80, 64), np.float32)}
    if ZOO[family].kind == "speech":
        return {"input_values": rng.standard_normal((1, 800), np.float32)}
    return {"pixel_values": rng.standard_normal((1, 3, 64, 64), np.float32)}


def path(name: str) -> Path:
    """The file for NAME.17 or NAME.20, which is exported if need be."""
    target = FOLDER / f"{name}.onnx"
    if not target.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        _export(name, partial := target.with_suffix(f".{os.getpid()}"))
        partial.replace(target)
    return target


def _export(name: str, target: Path) -> None:
    import operator

    import torch
    import transformers

    family, _, opset = name.partition(".")
    module, feed = operator.attrgetter(ZOO[family].module)(transformers), sample(name)

    class Wrapped(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = module(module.config_class(**ZOO[family].config))
            self.net.config.use_cache = False
            for weight in self.net.parameters():  # or exporters would merge the ones and zeros
                weight.data += torch.randn_like(weight) * 0.05

        def forward(self, *inputs: Any) -> Any:
            results = self.net(**dict(zip(feed, inputs, strict=True)))
            return (results.logits, results.pred_boxes) if "pred_boxes" in results else results[0]

    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Wrapped().eval(),
            tuple(map(torch.from_numpy, sample(name, 1).values())),
            target,
            input_names=[*feed],
            opset_version=int(opset),
            dynamo=opset != "17",
            external_data=False,
            verbose=False,
        )


_ONLY_TRACED = ("conformer", "swin", "t5", "xlnet")  # torch.export fails on these
NAMES = sorted([f"{n}.17" for n in ZOO] + [f"{n}.20" for n in ZOO if n not in _ONLY_TRACED])

if __name__ == "__main__":
    for each in sys.argv[1:] or NAMES:
        print(path(each))
