"""The int8 matmul, beside the same rounding in plain floats."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import ANSWERS, QUESTIONS, random_ensemble

from lora_ens.engine import int8
from lora_ens.engine.backbone import Backbone
from lora_ens.engine.matmul import linear


def plain(x, weight, bias):
    (codes, steps), (tokens, low, step) = int8.quantise_weight(weight), int8.quantise_tokens(x)
    return (tokens.double() * step + low) @ (codes.double() * steps[:, None]).T + bias


@pytest.mark.parametrize("in_floats", [False, True])
@given(st.integers(1, 9), st.integers(1, 70), st.integers(1, 40), st.booleans())
def test_each_token_gets_the_product_of_its_own_codes(in_floats, rows, inputs, outputs, extreme):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    if extreme:  # the largest codes side by side, which would overflow 16 bits
        x, weight = x.sign(), weight.sign()
    with pytest.MonkeyPatch.context() as patch:
        if in_floats:
            patch.setattr(int8, "has_int8_matmul", lambda _: False)
        held = int8.Int8Weight(weight)
        ours, beside_a_huge_one = held.product(x, bias), held.product(torch.cat([x, 1e4 * x[:1]]), bias)
    torch.testing.assert_close(ours, plain(x, weight, bias).float(), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(ours, beside_a_huge_one[:rows], atol=1e-4, rtol=0)
    torch.testing.assert_close(ours, x @ weight.T + bias, atol=0.1 * inputs**0.5, rtol=0)


def test_the_gradient_is_near_that_in_floats():
    torch.manual_seed(0)
    x, weight, above = torch.randn(5, 64, requires_grad=True), torch.randn(48, 64), torch.randn(5, 48)
    [ours] = torch.autograd.grad(linear(x, int8.Int8Weight(weight), None), x, above)
    assert 0 < (ours - above @ weight).norm() < 0.03 * ours.norm()


def test_the_head_withstands_a_huge_feature(monkeypatch):
    monkeypatch.setattr(int8, "ROWS_AT_ONCE", 128)
    torch.manual_seed(0)
    x, weight = torch.randn(4, 64), torch.randn(300, 64) / 8
    x[:, 0], weight[:, 0] = 200, weight[:, 0] / 100 - 0.5
    torch.testing.assert_close(int8.Int8Head(weight).product(x), x @ weight.T, atol=0.1, rtol=0)


def test_scores_stay_near_those_in_fp32(backbone):
    ours, full = (
        np.hstack([p.token_logprobs for p in random_ensemble(own).score(QUESTIONS, ANSWERS)])
        for own in (Backbone(backbone.name, "w8a8"), backbone)
    )
    assert 0 < np.abs(ours - full).mean() < 0.05
