"""FP8 attention as others write it, with nothing taken from fp8gate."""

import math
from dataclasses import dataclass

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass
class Tiled:
    """An online softmax over tiles of keys, with a scale for each head, or for each row if scales are powers of two."""

    tile: int = 128
    reverse: bool = False
    probability_scale: float = 256.0
    sums_cast_probabilities: bool = False
    gradient_format: torch.dtype = E5M2
    powers_of_two: bool = False
    fault: str = ""

    def cast(self, x, dtype=E4M3, scale=None):
        largest = torch.finfo(dtype).max
        if scale is None:
            scale = largest / x.abs().amax(-1 if self.powers_of_two else (-2, -1), keepdim=True).clamp(min=1e-30)
            scale = scale.log2().floor().exp2() if self.powers_of_two else scale
        scaled = (x * scale).clamp(-largest, largest)
        if self.fault == "truncates":
            scaled = (scaled.view(torch.int32) & -(1 << 20)).view(torch.float32)
        if self.fault == "first row's descale" and dtype == E4M3 and isinstance(scale, torch.Tensor):
            return scaled.to(dtype).float() / scale[..., :1, :]
        return scaled.to(E5M2 if self.fault == "e5m2" else dtype).float() / scale

    def logits(self, q, k, causal, backward=False):
        logits = q @ k.mT / math.sqrt(q.shape[-1])
        if self.fault == "drops the last key":
            logits[..., -1] = -1e9
        if causal and self.fault == "weak mask":
            return logits - 30 * torch.ones(logits.shape[-2:]).triu(1)
        if causal and not (backward and self.fault == "no mask backward"):
            logits = logits.masked_fill(torch.ones(logits.shape[-2:]).triu(1).bool(), -1e30)
        return logits

    def shared(self, x, heads):
        group = heads // x.shape[1]
        return x.repeat(1, group, 1, 1) if self.fault == "wrong heads" else x.repeat_interleave(group, 1)

    def __call__(self, q, k, v, causal=False):
        if self.fault == "ignores strides":
            q = q.as_strided(q.shape, torch.empty(q.shape).stride())
        return Passes.apply(q, self.shared(k, q.shape[1]), self.shared(v, q.shape[1]), causal, self)


class Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal, how):
        q, k, v = map(how.cast, (q, k, v))
        top, total, output = torch.full_like(q[..., :1], 0 if how.fault == "maximum from 0" else -1e20), 0, 0
        tiles = list(zip(how.logits(q, k, causal).split(how.tile, -1), v.split(how.tile, -2), strict=True))
        for logits, values in tiles[::-1] if how.reverse else tiles:
            before, top = top, torch.maximum(top, logits.amax(-1, keepdim=True))
            p, shrink = (logits - top).exp(), (before - top).exp()
            cast = how.cast(p, scale=how.probability_scale)
            total = total * shrink + (cast if how.sums_cast_probabilities else p).sum(-1, keepdim=True)
            output = output * shrink + cast @ values
        if how.fault == "counts padding":
            total = total + -k.shape[2] % how.tile * (-top).exp()
        output = (output / total).bfloat16().float()
        ctx.save_for_backward(q, k, v, output, top + total.log())
        ctx.causal, ctx.how = causal, how
        return output

    @staticmethod
    def backward(ctx, do):
        (q, k, v, output, log_total), how = ctx.saved_tensors, ctx.how
        do = how.cast(do, how.gradient_format)
        p = (how.logits(q, k, ctx.causal, backward=True) - log_total).exp()
        ds = p * (do @ v.mT - (do * output).sum(-1, keepdim=True))
        ds = how.cast(
            ds, how.gradient_format, {"unscaled ds": 1.0, "fixed ds scale": 2.0**16}.get(how.fault)
        ) / math.sqrt(q.shape[-1])
        dv = how.cast(p, scale=1.0 if how.fault == "loses mass backward" else 256.0).mT @ do
        return ds @ k, ds.mT @ q * (1.05 if how.fault == "dk 5% large" else 1), dv, None, None


tiled = Tiled()


def with_scaled_queries(q, k, v, causal=False):
    """As before an `exp2`, its casts meet the queries times log2(e)."""
    factor, how = math.log2(math.e), Tiled()
    cast = Tiled(powers_of_two=True).cast(q * factor) / factor
    return how(q + (cast - q).detach(), k, v, causal)


class Delayed(Tiled):
    """Its values' scale suits the largest amax that it has seen."""

    largest = 0.0

    def __call__(self, q, k, v, causal=False):
        scale, self.largest = 448 / (self.largest or 448), max(self.largest, float(v.detach().abs().max()))
        return super().__call__(q, k, v + (self.cast(v, scale=scale) - v).detach(), causal)


def in_bf16(q, k, v, causal=False):
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(q, k, v, is_causal=causal, enable_gqa=True).bfloat16()


def zeros(q, k, v, causal=False):
    return 0 * (q + k.sum() + v.sum())
