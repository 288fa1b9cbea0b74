"""Generates text with a model that is spread over all cards.

devicehub run -d npu examples/huggingface/device_map.py [MODEL]
"""

import sys

import transformers


def main(name: str = "distilbert/distilgpt2") -> dict:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, device_map="auto")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("the film was", return_tensors="pt").to(model.device)
    output = model.generate(
        **prompt, max_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    return {
        "devices": sorted({str(parameter.device) for parameter in model.parameters()}),
        "text": tokenizer.decode(output.sequences[0]),
        "best_logits": [step.max().item() for step in output.logits],
    }


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
