"""What each ONNX operator means. Importing a module registers its operators."""
