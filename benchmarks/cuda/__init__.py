"""The CUDA path: measured on a GPU, and compiled, estimated and interpreted without one."""
