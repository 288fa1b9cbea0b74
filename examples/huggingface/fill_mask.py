"""A transformers pipeline.

devicehub run -d npu examples/huggingface/fill_mask.py [MODEL [DEVICE]]
"""

import sys

import transformers


def main(name: str = "distilbert/distilbert-base-uncased", device: str = "npu") -> dict:
    pipeline = transformers.pipeline("fill-mask", name, device=device)
    guesses = pipeline("the film was [MASK]", top_k=3)
    return {
        "device": pipeline.model.device.type,
        "words": [guess["token_str"] for guess in guesses],
        "scores": [guess["score"] for guess in guesses],
    }


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
