"""Fine-tunes DistilBERT in bfloat16 with Trainer, then repeats the second half from a checkpoint.

devicehub run -d npu examples/huggingface/fine_tune.py [MODEL]
"""

import sys
import tempfile

import torch
import transformers

STEPS = 8
VERDICTS = {"great": 1, "dull": 0, "lovely": 1, "awful": 0}
SUBJECTS = ["film", "book", "long song", "very short play"]


def train(name: str, folder: str, checkpoint: str | None = None) -> transformers.Trainer:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reviews = [
        {**tokenizer(f"the {subject} was {verdict}"), "label": label}
        for subject in SUBJECTS
        for verdict, label in VERDICTS.items()
    ]
    arguments = transformers.TrainingArguments(
        folder,
        bf16=True,
        use_cpu=not torch.accelerator.is_available(),
        max_steps=STEPS,
        save_steps=STEPS // 2,
        logging_steps=1,
        per_device_train_batch_size=8,
        learning_rate=1e-4,
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=reviews, processing_class=tokenizer
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer


def losses(trainer: transformers.Trainer) -> list[float]:
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main(name: str = "distilbert/distilbert-base-uncased") -> dict:
    with tempfile.TemporaryDirectory() as folder:
        unbroken = train(name, folder)
        resumed = train(name, folder, f"{folder}/checkpoint-{STEPS // 2}")
    device = next(resumed.model.parameters()).device
    return {"device": device.type, "losses": losses(unbroken), "resumed": losses(resumed)}


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
