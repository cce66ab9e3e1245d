"""Run an exported classifier without deepsup or torch: python classify.py best.onnx photo.jpg"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

model, file = sys.argv[1:]
about = json.loads(Path(f"{model}.json").read_text(encoding="utf-8"))
size, mean, std = (about["preparation"][key] for key in ("size", "mean", "std"))

image = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
width, height = (size * side // min(image.size) for side in image.size)
left, top = round((width - size) / 2), round((height - size) / 2)
bands = [band.convert("F").resize((width, height), Image.Resampling.BILINEAR) for band in image.split()]
pixels = np.stack(bands, -1)[top : top + size, left : left + size] / 255
batch = ((pixels - mean) / std).transpose(2, 0, 1)[None].astype(np.float32)

logits = onnxruntime.InferenceSession(model).run(None, {about["inputs"][0]["name"]: batch})[0][0]
odds = np.exp(logits - logits.max())
ranked = sorted(zip((odds / odds.sum()).tolist(), about["names"], strict=True), reverse=True)
print(json.dumps([{"class": name, "probability": round(share, 4)} for share, name in ranked[:5]]))
