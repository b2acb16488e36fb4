"""The one decode step, its settings and what it leaves for scoring."""
