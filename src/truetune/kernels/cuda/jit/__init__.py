"""The Triton kernels. They compute in fp32, and none is compiled anew for another number of tokens."""
