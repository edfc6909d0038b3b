"""The CPU back end: kernels generated through LLVM for the processor at hand."""
