from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from shoal.kernels.cpu.matmul import NativeLinear
from shoal.kernels.cpu.tuning import INT8_PRODUCTS, CpuTuning, exact_weight_limit, linears
from shoal.kernels.int8 import Int8Linear
from shoal.kernels.interface import Norm, Projection
from shoal.kernels.reference.matmul import Stepwise, TorchLinear
from shoal.services.engine.hardware.cpu import cpu_tuning

# Rows, inputs and outputs: whole vectors, ragged ends, and several bands of rows.
SHAPES = [(1, 576, 192), (23, 96, 70), (5, 37, 2), (131, 2048, 66)]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def projections(inputs, outputs, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    bias, norm = torch.randn(outputs).to(dtype), Norm(torch.rand(inputs).to(dtype), 0.1)
    yield Projection(weight)
    yield Projection(weight.bfloat16().to(dtype), bias, Norm(None, 1e-5))
    yield Projection(weight, bias, norm, gated=True)


def in_float32(projection):
    norm = projection.norm
    if norm is not None and norm.weight is not None:
        norm = replace(norm, weight=norm.weight.float())
    bias = None if projection.bias is None else projection.bias.float()
    return Projection(projection.weight.float(), bias, norm, projection.gated)


@pytest.fixture(params=INT8_PRODUCTS)
def product(request):
    make = INT8_PRODUCTS[request.param]
    limit = exact_weight_limit(make)
    if limit is None:
        pytest.skip(f"this processor cannot run {request.param}'s int8 product")
    torch.manual_seed(0)
    return {"product": make, "weight_limit": limit}


@pytest.mark.parametrize("name", linears(None))
@pytest.mark.parametrize("rows", [1, 70])
def test_each_linear_is_the_plain_product(name, rows):
    if name not in cpu_tuning().gflops["float32"]:
        pytest.skip(f"this build of torch lacks {name}")
    x, weight, bias = torch.randn(rows, 96), torch.randn(40, 96), torch.randn(40)
    result = linears(None)[name](Projection(weight, bias))(x)
    torch.testing.assert_close(result, x @ weight.T + bias, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_the_native_projection_matches_its_steps(library, rows, inputs, outputs, dtype):
    for projection in projections(inputs, outputs, dtype):
        x = torch.randn(rows, inputs).to(dtype)
        expected = Stepwise(in_float32(projection), TorchLinear)(x.float())
        linear, residual = NativeLinear(projection, library=library), torch.randn_like(expected)
        within = {"atol": TOLERANCES[dtype], "rtol": TOLERANCES[dtype]}
        torch.testing.assert_close(linear(x), expected.to(dtype), **within)
        added = linear(x, residual.to(dtype))
        torch.testing.assert_close(added, (expected + residual).to(dtype), **within)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_the_native_int8_projection_matches_its_steps(library, rows, inputs, outputs):
    def exactly(weight, scales):
        return lambda x: (x.round().double() @ weight.double().T).float() * scales

    def twin(weight, bias):
        return Int8Linear(weight, bias, product=exactly, weight_limit=library.weight_limit)

    for projection in projections(inputs, outputs, torch.float32):
        x = torch.randn(rows, inputs)
        x[:, 3] *= 20
        expected = Stepwise(projection, twin)(x)
        result = NativeLinear(projection, library=library, int8=True)(x)
        # A number on the edge between two levels may round the other way, but few are.
        error = (result - expected).norm(dim=1) / expected.norm(dim=1)
        assert error.median() < 1e-5
        assert error.max() < 2e-3


def test_native_int8_products_do_not_saturate(library):
    weight = torch.zeros(2, 64)
    weight[:, 0] = torch.tensor([1, -1])  # the rotation spreads this evenly, at the largest level
    x = torch.cat([weight, torch.zeros(1, 64)])
    result = NativeLinear(Projection(weight), library=library, int8=True)(x)
    torch.testing.assert_close(result, x @ weight.T)


@pytest.mark.parametrize("int8", [False, True])
def test_neither_company_nor_other_callers_change_a_native_row(library, int8):
    *_, projection = projections(576, 384, torch.bfloat16)
    linear = NativeLinear(projection, library=library, int8=int8)
    x = torch.randn(300, 576).bfloat16()
    with ThreadPoolExecutor(3) as callers:
        apart = torch.cat(list(callers.map(linear, x.split([1, 2, 7, 20] * 10))))
    assert torch.equal(apart, linear(x))


def test_the_native_projection_refuses_rows_of_another_shape_or_type(library):
    linear = NativeLinear(Projection(torch.ones(8, 16)), library=library)
    for wrong in [(torch.ones(2, 8),), (torch.ones(2, 16).half(),), (torch.ones(2, 16),) * 2]:
        with pytest.raises(ValueError, match="expected"):
            linear(*wrong)


def test_int8_products_round_and_are_exact_even_at_the_extremes(product):
    limit = product["weight_limit"]
    weight = torch.randint(-limit, limit + 1, (48, 256), dtype=torch.int8)
    weight[0], weight[1] = limit, -limit
    x = torch.rand(33, 256) * 254 - 127
    x[0], x[1] = 127, -127
    expected = x.round().double() @ weight.double().T
    assert torch.equal(product["product"](weight, torch.ones(48))(x).double(), expected)


def test_a_few_huge_channels_do_not_swamp_the_rest(product):
    x, weight, bias = torch.randn(20, 576), torch.randn(64, 576), torch.randn(64)
    x[:, 7] *= 40
    weight[:, 7] = 0  # so the answer rests on the small channels alone
    expected = x @ weight.T + bias
    error = Int8Linear(weight, bias, **product)(x) - expected
    assert 0 < error.norm() / expected.norm() < 0.04


def test_a_row_does_not_depend_on_its_company(product):
    linear = Int8Linear(torch.randn(64, 128), None, **product)
    x = torch.randn(20, 128)
    loud = torch.cat([x[:10], 1000 * x[10:-1], torch.zeros(1, 128)])
    assert torch.equal(linear(loud)[:10], linear(x)[:10])
    assert linear(loud)[-1].abs().max() < 1e-12


def test_a_saturating_product_gets_seven_bit_weights():
    def saturating(weight, scales):
        def multiply(x):
            pairs = ((x[:, None] + 128) * weight).unflatten(2, (-1, 2)).sum(3)
            return pairs.clamp(-32768, 32767).sum(2) - 128 * weight.sum(1)

        return multiply

    assert exact_weight_limit(saturating) == 63


@pytest.mark.parametrize(("half", "chosen"), [(18, "float32"), (210, "float32"), (380, "bfloat16")])
def test_sixteen_bits_are_chosen_only_where_clearly_faster(half, chosen):
    tuning = CpuTuning({"float32": {"torch": 79, "onednn": 193}, "bfloat16": {"torch": half}}, {})
    assert (tuning.fastest_dtype(), tuning.fastest("float32")) == (chosen, "onednn")


@pytest.mark.parametrize(("rate", "chosen"), [(230, "native"), (900, "onednn")])
def test_a_library_replaces_the_native_product_only_if_far_faster(rate, chosen):
    assert CpuTuning({"int8": {"native": 200, "onednn": rate}}, {}).fastest("int8") == chosen
