"""Other people's kernels and layers behind the signatures that the commands expect. They need a GPU."""

import functools

import torch


def cublas(a, a_descale, b, b_descale, fast=False):
    if any(side % 128 for side in (*a.shape, *b.shape)) or not (a.is_contiguous() and b.is_contiguous()):
        raise NotImplementedError("whole, contiguous tiles only")
    return torch._scaled_mm(a, b.T, a_descale, b_descale, out_dtype=torch.bfloat16, use_fast_accum=fast)


cublas_fast = functools.partial(cublas, fast=True)


def torchao_rowwise(in_features, out_features, bias):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    master = torch.nn.Linear(in_features, out_features, bias=bias)
    return convert_to_float8_training(master, config=Float8LinearConfig.from_recipe_name("rowwise"))


def te_blockwise(in_features, out_features, bias):
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import Float8BlockScaling

    class Linear(te.Linear):
        def forward(self, x):
            with te.autocast(enabled=True, recipe=Float8BlockScaling()):
                return super().forward(x)

    return Linear(in_features, out_features, bias=bias)
