"""Evaluate google/flan-t5-small with Composer on simulated mps, with and without devicesafe, against the CPU.

Needs Linux, a C++ compiler and `composer[nlp]`. The model is downloaded from the Hugging Face Hub on the first run.
"""

import argparse
import logging
import warnings

import torch
import transformers
from composer import Trainer
from composer.metrics import LanguageCrossEntropy, MaskedAccuracy
from composer.models import HuggingFaceModel

from devicesafe import testing
from devicesafe.composer import DeviceSafe

MODEL = "google/flan-t5-small"
SUBJECTS = {"The man": "Der Mann", "The woman": "Die Frau", "The child": "Das Kind", "The teacher": "Der Lehrer"}
ACTIONS = {
    "reads a book": "liest ein Buch",
    "drinks water": "trinkt Wasser",
    "opens the door": "öffnet die Tür",
    "writes a letter": "schreibt einen Brief",
}


def batches(tokenizer: transformers.PreTrainedTokenizerBase, count: int) -> torch.utils.data.DataLoader:
    pairs = [(f"{a} {b}.", f"{c} {d}.") for a, c in SUBJECTS.items() for b, d in ACTIONS.items()]
    shape = {"padding": "max_length", "max_length": 16, "truncation": True, "return_tensors": "pt"}

    def collate(rows: list[tuple[str, str]]) -> dict[str, torch.Tensor]:
        labels = tokenizer([german for _, german in rows], **shape).input_ids
        inputs = tokenizer([f"translate English to German: {english}" for english, _ in rows], **shape)
        return {**inputs, "labels": labels.masked_fill(labels == tokenizer.pad_token_id, -100)}

    return torch.utils.data.DataLoader((pairs * count)[: 4 * count], 4, collate_fn=collate)


def evaluate(device: str, callbacks: list[DeviceSafe], count: int) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    model = HuggingFaceModel(network, tokenizer, use_logits=True, metrics=[LanguageCrossEntropy(), MaskedAccuracy()])
    trainer = Trainer(model=model, device=device, precision="fp32", callbacks=callbacks, progress_bar=False)
    try:
        with testing.counting() as counts:
            trainer.eval(batches(tokenizer, count))
    except RuntimeError as error:
        return f"  crashes: {str(error)[:51]}"
    loss, accuracy = map(float, trainer.state.eval_metric_values.values())
    return f"{loss:15.5f}{accuracy:10.5f}{counts.to_host_bytes:16,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=20, help="of 4 sentences each")
    count = parser.parse_args().batches
    warnings.simplefilter("ignore")
    logging.getLogger("composer").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    testing.simulate_mps()
    rows = {
        "cpu": evaluate("cpu", [], count),
        "mps, stock": evaluate("mps", [], count),
        "mps, DeviceSafe()": evaluate("mps", [DeviceSafe()], count),
        'mps, DeviceSafe(audit="never")': evaluate("mps", [DeviceSafe(audit="never")], count),
    }
    print(f"\n{MODEL}, {count} batches; mps is simulated.\n")
    print(f"{'':30}{'cross-entropy':>15}{'accuracy':>10}{'bytes to host':>16}")
    for name, row in rows.items():
        print(f"{name:30}{row}")


if __name__ == "__main__":
    main()
