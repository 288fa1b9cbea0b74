"""torch_npu may replace ``os.getenv`` here, which some libraries undo. The stand-in never does."""
