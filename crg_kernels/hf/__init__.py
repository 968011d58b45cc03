"""What users call on a transformers model."""
