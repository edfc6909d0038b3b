"""What the OpenCL and CUDA back ends share: kernels written as C, and programs that launch them."""
