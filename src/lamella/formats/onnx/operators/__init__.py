"""ONNX's operators as layers, with one file a family. Importing a file registers its operators."""
