"""The torch modules. Submodule attribute names are safetensors keys and ONNX input names: do not rename them."""
