"""Small COCO projects on disk, and a quiet Trainer, for the keypoint and detection tests."""

import json

import pytorch_lightning as pl
from PIL import Image, PngImagePlugin


def write_image(path, size=(40, 20), box=None):
    """A black picture of ``size`` (width, height), white inside ``box``. It is no copy of another."""
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = Image.new("L", size)
    if box:
        picture.paste(255, box)
    (text := PngImagePlugin.PngInfo()).add_text("Title", str(path))
    picture.save(path, pnginfo=text)
    return path


def coco_content(count=5):
    """Image i has one cat at x = i + 1, with a nose and an unlabelled tail."""
    return {
        "images": [{"id": i, "file_name": f"{i}.png", "width": 40, "height": 20} for i in range(count)],
        "annotations": [
            {
                "id": 100 + i,
                "image_id": i,
                "category_id": 10,
                "bbox": [i + 1, 4, 16, 8],
                "keypoints": [i + 5, 6, 2, 0, 0, 0],
            }
            for i in range(count)
        ],
        "categories": [{"id": 10, "name": "cat", "keypoints": ["nose", "tail"]}, {"id": 9, "name": "ball"}],
    }


def write_coco(root, content, name="labels.json", images="."):
    for i in range(len(content["images"])):
        write_image(root / images / f"{i}.png", box=(i + 1, 4, i + 17, 12))
    file = root / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))
    return file


def quiet_trainer(**options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return pl.Trainer(accelerator="cpu", num_sanity_val_steps=0, **{**quiet, **options})
