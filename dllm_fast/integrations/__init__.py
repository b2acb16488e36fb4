"""Adapters that plug dllm_fast into other libraries."""
