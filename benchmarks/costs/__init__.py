"""What each OpInfo entry costs on the emulator, beside the CPU. See docs/operator_costs.md."""
