"""Auto-ICL: from a request to a winner."""
