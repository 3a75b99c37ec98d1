"""Turn photos into one class, and check the saved files with the model's own library.

python benchmarks/photos.py timm:resnet18.a1_in1k FOLDER hummingbird
"""

import argparse
import io
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

import brinkline as bl


def ordinary_pipeline(model: str) -> Callable[[Image.Image], torch.Tensor]:
    hub, _, name = model.partition(":")
    if hub == "timm":
        import timm

        network = timm.create_model(name, pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        return lambda image: network(transform(image)[None])[0]
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(name)
    network = transformers.AutoModelForImageClassification.from_pretrained(name)
    return lambda image: network(**processor(image, return_tensors="pt")).logits[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "folder", "target"):
        parser.add_argument(name)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--method")
    given = parser.parse_args()
    classify, started = ordinary_pipeline(given.model), time.process_time()
    found = bl.attack(
        given.model, given.folder, given.method, targets=given.target, limit=given.limit
    )
    seconds, target, chances, levels = time.process_time() - started, found.targets[0], [], [0]
    sources = {
        Path(name).with_suffix(".png").as_posix(): name for name in found.details["row_names"]
    }
    for name, content in found.images.items():
        example = Image.open(io.BytesIO(content))
        photo = ImageOps.exif_transpose(Image.open(Path(given.folder, sources[name])))
        levels.append(np.abs(np.asarray(example, int) - np.asarray(photo.convert("RGB"))).max())
        with torch.no_grad():
            scores = classify(example).softmax(0)
        chances += [float(scores[target])] * (scores.argmax() == target)
    print(
        f"{len(chances)} of {len(found)} files read as {given.target}, with a chance of at least "
        f"{min(chances, default=0):.2f}; largest change {max(levels)}/255; "
        f"clean accuracy {(found.clean_answer == found.labels).float().mean():.0%}; "
        f"{found.cost.passes / len(found):.0f} passes and {seconds / len(found):.1f} s a photo"
    )


if __name__ == "__main__":
    main()
