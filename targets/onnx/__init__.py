"""The ONNX target: a folder that stock ONNX Runtime and ONNX Runtime GenAI load."""
