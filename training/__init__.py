"""Trains the pocket model: `python -m training.train --help`."""
