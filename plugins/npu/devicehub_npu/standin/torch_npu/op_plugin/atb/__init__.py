"""ATB is Huawei's library for transformers, which the plugin does not call."""
