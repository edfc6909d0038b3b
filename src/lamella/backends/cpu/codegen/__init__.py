"""The vocabulary that kernels are written in, and its way through LLVM to machine code."""
