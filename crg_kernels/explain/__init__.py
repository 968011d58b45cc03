"""Why a word was said: grounding, exact effects and traces."""
