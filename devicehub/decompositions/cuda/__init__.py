"""What CUDA has and the CPU lacks. torch and libraries ask it of every accelerator."""
