"""Hugging Face's Trainer with the callback. A model that is loaded in bfloat16 is fine-tuned at the usual rate.

Nothing fails, and all looks well. The callback says that most of the weights never move.
"""

import tempfile

import torch
from transformers import DistilBertConfig, DistilBertForSequenceClassification, Trainer, TrainingArguments

from devicesafe.transformers import DeviceSafe


def main() -> None:
    torch.manual_seed(0)
    config = DistilBertConfig(vocab_size=100, dim=64, hidden_dim=128, n_layers=2, n_heads=2)
    model = DistilBertForSequenceClassification(config).to(torch.bfloat16)
    texts = torch.randint(1, 100, (320, 16))
    data = [{"input_ids": text, "labels": (text[0] > 50).long()} for text in texts]
    before = [weight.detach().clone() for weight in model.parameters()]
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder, learning_rate=2e-5, num_train_epochs=1, use_cpu=True, report_to="none", disable_tqdm=True
        )
        Trainer(model, args, train_dataset=data, callbacks=[DeviceSafe()]).train()
    moved = torch.cat([(new != old).flatten() for new, old in zip(model.parameters(), before, strict=True)])
    print(f"{moved.float().mean():.0%} of the weights have moved")


if __name__ == "__main__":
    main()
