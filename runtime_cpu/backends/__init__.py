"""The engines that run a model: our kernels, ONNX Runtime and llama.cpp."""
