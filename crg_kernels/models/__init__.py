"""What differs between model families: their parts, prompts, caches and image features."""
