"""The back end for any OpenCL 1.2 device, through pyopencl."""
