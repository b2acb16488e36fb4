"""The Triton kernels. They follow kernels/cuda, and kernels/common derives their arithmetic."""
