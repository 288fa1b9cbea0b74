"""A small diffusers pipeline with random weights.

devicehub run -d npu examples/huggingface/diffusion.py
"""

import diffusers
import torch


def main() -> dict:
    torch.manual_seed(0)
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=8,
        out_channels=8,
        num_layers=2,
        sample_size=8,
        activation_fn="geglu",
    )
    decoder = diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4)
    pipeline = diffusers.DiTPipeline(transformer.eval(), decoder.eval(), diffusers.DDIMScheduler())
    pipeline.to(torch.accelerator.current_accelerator() or "cpu")
    noise = torch.Generator().manual_seed(0)
    (image,) = pipeline([7], generator=noise, num_inference_steps=4, output_type="np").images
    return {"device": pipeline.device.type, "first_row": image[0].flatten().tolist()}


if __name__ == "__main__":
    print(main())
