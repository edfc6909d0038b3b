"""The kernels that are the same in OpenCL C and in CUDA C."""
