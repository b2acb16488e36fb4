"""Reading a checkpoint into a `Model`."""
