"""The one driver under every call, and the kinds of work that it runs."""
