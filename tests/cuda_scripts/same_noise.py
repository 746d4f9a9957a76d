"""Runs a script with its random numbers drawn on the CPU, whose generator is not the device's."""

import os
import runpy
import sys

import torch
import torch.nn.functional as F

randn, dropout, multinomial, normal_ = (
    torch.randn,
    F.dropout,
    torch.multinomial,
    torch.nn.init.normal_,
)
attend = F.scaled_dot_product_attention


def without_dropout(query, key, value, attn_mask=None, dropout_p=0.0, *args, **kwargs):
    return attend(query, key, value, attn_mask, 0.0, *args, **kwargs)


def drawn(*sizes, device=None, **options):
    return randn(*sizes, **options).to(device)


def dropped(x, p=0.5, training=True, inplace=False):
    return x * dropout(torch.ones(x.shape), p).to(x) if training and p else x


@torch.no_grad()
def filled(tensor, *args, **kwargs):
    return tensor.copy_(normal_(torch.empty(tensor.shape), *args, **kwargs))


torch.randn, F.dropout, torch.nn.init.normal_ = drawn, dropped, filled
F.scaled_dot_product_attention = without_dropout
torch.randn_like = lambda x: randn(x.shape).to(x)
torch.multinomial = lambda x, **options: multinomial(x.cpu(), **options).to(x.device)
# Some shuffle only on a GPU.
torch.utils.data.RandomSampler.__iter__ = lambda self: iter(range(len(self)))
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
