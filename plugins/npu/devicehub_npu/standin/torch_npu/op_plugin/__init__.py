"""The part of torch_npu that holds its operators. Programs import only ATB's loader from it."""
