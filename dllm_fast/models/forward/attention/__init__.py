"""Attention for the rows of a flat pass: one interface, and an implementation for each device."""
