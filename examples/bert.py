"""Fine-tune a pretrained text encoder, in one process or many. It needs the extra `pretrained`.

    python examples/bert.py
    python examples/bert.py --train_data train.csv --val_data test.csv --label category
    fleetrun --nproc_per_node 2 examples/bert.py --output tuned

Without --train_data it learns to tell which module of Python a line of its help is from.
"""

import argparse
import importlib
import inspect

from fleettrain import Trainer, parse_train_configs
from fleettrain.data import Texts
from fleettrain.models import Bert

MODULES = ["math", "socket", "threading", "argparse", "zlib", "codecs"]


def help_lines():
    """Two tables of the first lines of docstrings, with every fifth one for validation."""
    found = {}
    for name in MODULES:
        public = [v for k, v in inspect.getmembers(importlib.import_module(name)) if k[0] != "_"]
        methods = [m for v in public if inspect.isclass(v) for m in vars(v).values()]
        for item in filter(inspect.isroutine, public + methods):
            lines = [line for line in (item.__doc__ or "").splitlines() if "->" not in line]
            if text := next((line.strip() for line in lines if line.strip()), None):
                found.setdefault(text, name)
    rows = [{"text": text, "label": name} for text, name in found.items()]
    return [row for n, row in enumerate(rows) if n % 5], rows[::5]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--train_data", help="a CSV, TSV, JSON Lines or Parquet file")
    parser.add_argument("--val_data", help="the same, for validation")
    parser.add_argument("--text", nargs="+", default=["text"], help="a column, or two for pairs")
    parser.add_argument("--label", default="label", help="the column of the classes")
    parser.add_argument("--output", help="a folder for the model, which Transformers loads too")
    configs = parse_train_configs(parser, lr=None, epochs=3, seed=0)
    if configs.val_data and not configs.train_data:
        parser.error("--val_data needs --train_data")

    sources = (configs.train_data, configs.val_data) if configs.train_data else help_lines()
    train, val = (
        source and Texts(source, configs.text, configs.label, tokenizer=configs.model)
        for source in sources
    )
    model = Bert.from_pretrained(configs.model, train.num_classes, lr=configs.lr)
    trainer = Trainer(model, callbacks=configs.callbacks, seed=configs.seed)
    history = trainer.fit(train, val, epochs=configs.epochs, batch_size=configs.batch_size)
    if configs.output:
        trainer.save_pretrained(configs.output)
    if trainer.is_main and history and val:
        print(f"validation accuracy: {history[-1]['val_accuracy']:.1%}")


if __name__ == "__main__":
    main()
