"""Swap a stock model's attention for route attention: gates set by hand, and then the paper's method.

python examples/swap_attention.py photo.jpg
"""

import argparse

from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import crg_kernels as crg

parser = argparse.ArgumentParser()
parser.add_argument("photo")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
arguments = parser.parse_args()

model = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype="float32")
processor = AutoProcessor.from_pretrained(arguments.model)
content = [{"type": "image"}, {"type": "text", "text": "Describe this image."}]
text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
image = Image.open(arguments.photo).convert("RGB")
inputs = processor(text=text, images=image, do_image_splitting=False, return_tensors="pt")


def answer():
    ids = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


print("Stock:", answer())

model.set_attn_implementation({"text_config": "crg"})  # This is crg.RouteAttention.
with crg.gated(model, visual=0.0):
    print("Visual routes off:", answer())

with crg.enable(model, processor, method="gating"):
    print("The paper's method:", answer())
