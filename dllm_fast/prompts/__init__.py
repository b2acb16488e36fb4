"""Text and chat to N+1 token rows."""
