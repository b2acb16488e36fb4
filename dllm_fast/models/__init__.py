"""Models: what a decoder needs of one, and how LLaDA, Dream and masked LMs provide it."""
