"""Defaults that --help and crg score must know without importing torch."""

from pathlib import Path

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
DEFAULT_PROMPT = "Please describe this image in detail."
DEFAULT_PRESET = Path("crg-preset.json")
BATCH_SIZE = 16
BY_SETTINGS = "crg"  # The label of whichever method the settings select.
