"""From photos and a prompt to a model's inputs."""
