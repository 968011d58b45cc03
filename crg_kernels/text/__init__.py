"""English text: its words and sentences, and the things that it names."""
