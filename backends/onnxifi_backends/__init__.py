"""The bundled backends. They use only the public names of onnxifi_py, as any plugin does."""
