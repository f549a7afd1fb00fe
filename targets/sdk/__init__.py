"""The C library for apps: the kernels' object code and a thin shim."""
