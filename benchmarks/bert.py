"""Fine-tuning MiniLM-L6 on short questions, against the Trainer of Transformers.

    python -m benchmarks.bert --banking77 FOLDER

The folder holds Banking77's train.csv, and the weights come from the Hugging Face Hub. Without it
the weights are random, and so are the texts, which have Banking77's lengths. Every side gets ids.
"""

import csv
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import harness, peers

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
ROWS, BATCH, CLASSES, RATE = 640, 32, 77, 5e-5


def questions(folder):
    """The ids of each text, and its class."""
    rng = np.random.default_rng(0)
    if not folder:
        lengths = (rng.lognormal(2.1, 0.72, ROWS) + 5.5).clip(max=98).astype(int)
        ids = [rng.integers(1000, 30522, length).tolist() for length in lengths]
        return ids, rng.integers(CLASSES, size=ROWS)
    from fleettrain.data.text.tokenizer import Tokenizer

    with Path(folder, "train.csv").open(newline="", encoding="utf-8") as file:
        texts, names = zip(*list(csv.reader(file))[1:], strict=True)
    chosen = rng.permutation(len(texts))[:ROWS]
    ids = [list(each.ids) for each in Tokenizer(NAME).encode([texts[row] for row in chosen])]
    return ids, np.unique(names, return_inverse=True)[1][chosen]


def with_fleettrain(device, folder, precision):
    from fleettrain import Trainer
    from fleettrain.callbacks import AMP
    from fleettrain.models import Bert

    ids, labels = questions(folder)
    longest = max(map(len, ids))
    data = np.array([row + [0] * (longest - len(row)) for row in ids]), labels
    if folder:
        model = Bert.from_pretrained(NAME, CLASSES, lr=RATE)
    else:
        model = Bert(CLASSES, lr=RATE, **SIZES)
    callbacks = [AMP(dtype=precision)] if precision != "float32" else []
    seconds, history = peers.timed(
        lambda: Trainer(model, callbacks=callbacks, device=device).fit(data, batch_size=BATCH)
    )
    return {"seconds": seconds, "loss": history[-1]["loss"]}


def with_transformers(device, folder, precision, grouped):
    import torch
    import transformers
    from transformers.trainer_pt_utils import get_length_grouped_indices

    ids, labels = questions(folder)
    rows = [{"ids": row, "label": int(label)} for row, label in zip(ids, labels, strict=True)]
    kind, padded = transformers.BertForSequenceClassification, []
    if folder:
        model = kind.from_pretrained(NAME, num_labels=CLASSES)
    else:
        model = kind(transformers.BertConfig(num_labels=CLASSES, **SIZES))

    def collate(batch):
        texts = [torch.tensor(row["ids"]) for row in batch]
        tokens = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
        padded.append(tokens.numel())
        label = torch.tensor([row["label"] for row in batch])
        return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": label}

    class Grouped(transformers.Trainer):
        def _get_train_sampler(self, *_):
            """It sorts 50 batches at a time on all of Banking77, but only 5 on so few rows."""
            return get_length_grouped_indices([*map(len, ids)], BATCH, mega_batch_mult=50)

    with tempfile.TemporaryDirectory() as output:
        options = transformers.TrainingArguments(
            output,
            per_device_train_batch_size=BATCH,
            num_train_epochs=1,
            learning_rate=RATE,
            bf16=precision == "bfloat16",
            use_cpu=device == "cpu",
            remove_unused_columns=False,
            save_strategy="no",
            report_to="none",
        )
        make = Grouped if grouped else transformers.Trainer
        seconds, result = peers.timed(lambda: make(model, options, collate, rows).train())
    real = sum(map(len, ids)) / sum(padded)
    return {"seconds": seconds, "loss": result.training_loss, "real_tokens": real}


def comparisons(options):
    same, folder = peers.threads(), options.banking77 and str(options.banking77)
    for precision in peers.PRECISIONS:
        given = {"device": options.device, "folder": folder, "precision": precision}
        ours = harness.Side("fleettrain", with_fleettrain, given, same)
        theirs = [("Transformers, grouped by length", True, 2)]
        theirs += [("Transformers, defaults", False, 5)] * (precision == "float32")
        sides = [
            harness.Side(name, with_transformers, {**given, "grouped": grouped}, same, target=ratio)
            for name, grouped, ratio in theirs
        ]
        yield harness.Comparison(
            f"MiniLM on {'Banking77' if folder else 'generated texts'}, {precision}",
            [ours, peers.cold(ours), *sides],
            same={"loss": 0.15},
        )


if __name__ == "__main__":
    harness.main(comparisons)
