"""The Huawei Ascend plugin."""
