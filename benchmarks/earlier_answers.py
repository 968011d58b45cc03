"""Each model's descriptions of 200 COCO photos that no benchmark times, for n-gram counts.

`python -m benchmarks.earlier_answers PHOTOS` records them anew, from the last 200 photos of that folder.
"""

import json
import sys
from pathlib import Path

import torch

import crg_kernels as crg
from benchmarks import workload
from crg_kernels.inputs.images import load_image

_COUNT, _BATCH, _TOKENS = 200, 8, 128


def record(folder):
    paths, answers = sorted(folder.glob("*.jpg"))[-_COUNT:], {}
    for size, name in workload.MODELS.items():
        model, processor = workload.load(name, torch.bfloat16)
        crg.enable(model, processor, method="contrast")
        answers[size] = []
        for start in range(0, _COUNT, _BATCH):
            inputs = workload.ask(processor, [load_image(x) for x in paths[start : start + _BATCH]], model)
            output = model.generate(**inputs, max_new_tokens=_TOKENS, return_dict_in_generate=True)
            for ids, length in zip(
                output.sequences[:, inputs["input_ids"].shape[1] :], output.lengths, strict=True
            ):
                answers[size].append(ids[:length].tolist())
            workload.EARLIER_ANSWERS.write_text(json.dumps(answers, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
