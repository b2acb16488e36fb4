"""Reads users' data files, and writes tables, files of answers and journals."""
