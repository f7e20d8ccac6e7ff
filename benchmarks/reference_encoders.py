"""Pretrained encoders as transformers and timm run them, each with its own preprocessing."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image


def load_image_reference(
    name: str, dtype: str = "float32", device: str = "cpu", backend: str = "torchvision"
) -> Callable[[Sequence[Path]], np.ndarray]:
    """A function from one batch of image files to their features [N, d].

    Args:
      backend: transformers resizes with "pil", or with "torchvision", which is its faster default.
    """
    if Path(name).parts[-2] == "timm" or Path(name).name == "timm":
        source = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"
        model = apply_model = timm.create_model(source, pretrained=True, num_classes=0)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

        def preprocess(images):
            return torch.stack([transform(image) for image in images])

    else:
        model = transformers.AutoModel.from_pretrained(name)
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend=backend)

        def preprocess(images):
            return processor(images, return_tensors="pt")["pixel_values"]

        def apply_model(pixels):
            if hasattr(model, "get_image_features"):
                return model.get_image_features(pixel_values=pixels).pooler_output
            return model(pixel_values=pixels).last_hidden_state[:, 0]

    model.eval().to(device, getattr(torch, dtype))

    @torch.inference_mode()
    def encode_images(paths: Sequence[Path]) -> np.ndarray:
        pixels = preprocess([Image.open(path).convert("RGB") for path in paths])
        return apply_model(pixels.to(device, getattr(torch, dtype))).float().cpu().numpy()

    return encode_images


@torch.inference_mode()
def encode_reference_texts(name: str, texts: list[str]) -> np.ndarray:
    """The features [N, d] of SigLIP's or CLIP's text tower."""
    model = transformers.AutoModel.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt")["input_ids"]
    return model.get_text_features(input_ids=ids).pooler_output.numpy()
