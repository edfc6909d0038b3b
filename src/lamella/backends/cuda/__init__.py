"""The back end for NVIDIA GPUs: CUDA C compiled by NVRTC, and replayed as a CUDA graph."""
