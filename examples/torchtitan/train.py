"""torchtitan 0.3's own trainer, with `attach` added. It takes torchtitan's flags, and `--precision`."""

import argparse
from dataclasses import replace

import torch
from torchtitan.components.quantization import Float8LinearConverter
from torchtitan.config import ConfigManager
from torchtitan.hf_datasets.text_datasets import DATASETS
from torchtitan.tools.logging import init_logger

import fp8gate

RECIPES = ("rowwise", "rowwise_with_gw_hp")
# torchtitan 0.3 calls this, and torch 2.13 has it under an older name.
vars(torch.distributed).setdefault("set_timeout", getattr(torch.distributed.distributed_c10d, "_set_pg_timeout", None))


def convert(config, recipe):
    emulate = not torch.cuda.is_available()
    converter = Float8LinearConverter.Config(recipe_name=recipe, filter_fqns=["lm_head"], emulate=emulate).build()
    # Asked to emulate, torchtitan would run tensorwise scaling whatever the recipe.
    converter.torchao_config = replace(type(converter.torchao_config).from_recipe_name(recipe), emulate=emulate)
    config.model_spec.model = converter.convert(config.model_spec.model)


def shuffle_by_seed(config):
    """torchtitan's seed leaves the data in one order, and seeds that share their data are not independent."""
    data, seed = DATASETS[config.dataloader.dataset], config.debug.seed
    DATASETS["shuffled"] = replace(data, loader=lambda path: data.loader(path).shuffle(seed=seed))
    config.dataloader.dataset = "shuffled"


def main():
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--precision", choices=["bf16", *RECIPES], default="rowwise")
    args, titans_flags = parser.parse_known_args()
    init_logger()
    config = ConfigManager().parse_args(titans_flags)
    if args.precision != "bf16":
        convert(config, args.precision)
    shuffle_by_seed(config)
    trainer = config.build()
    try:
        with fp8gate.attach(trainer.model_parts):
            trainer.train()
    finally:
        trainer.close()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
