"""The Halide back end: each group of fused layers is one Halide pipeline."""
