"""Turns a query and its N examples, as text or as a chat, into N+1 rows of token ids."""
