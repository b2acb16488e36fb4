def chat(system, *turns):
    """A row in the format of chat fine-tuning files."""
    each = zip(("system", "user", "assistant"), (system, *turns), strict=False)
    return {"messages": [{"role": role, "content": text} for role, text in each]}
