"""Reading what users bring: photos, prompts and JSON files."""
