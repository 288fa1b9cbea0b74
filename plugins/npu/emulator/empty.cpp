// For the libraries that torch_npu loads, and whose functions the emulator does not have.
