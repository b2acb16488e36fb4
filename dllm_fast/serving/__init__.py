"""`dllm-fast serve`: the engine behind the OpenAI API."""
