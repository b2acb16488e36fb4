"""Running a model's forward pass."""
