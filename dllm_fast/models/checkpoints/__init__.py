"""Reads a checkpoint into a `Model`."""
