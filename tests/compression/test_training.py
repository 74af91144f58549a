import pytest
import torch
from torch.nn import functional

from ovbench.compression.train.training import logit_loss, training
from ovbench.models.products import linear, rough_layers
from ovbench.models.slots import Slot


def test_logit_loss_and_its_gradient_are_pytorchs_kl_divergence():
    torch.manual_seed(0)
    logits, target = torch.randn(1, 7, 50, requires_grad=True), 3 * torch.randn(1, 7, 50)
    ours = logit_loss(logits, target)
    theirs = functional.kl_div(logits[0].log_softmax(-1), target[0].softmax(-1), reduction="batchmean")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(2 * loss, logits)[0] for loss in (ours, theirs)))


@pytest.mark.parametrize("has_bf16", [False, True])
def test_rough_layers_take_bfloat16_only_where_the_cpu_has_it(monkeypatch, has_bf16):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    torch.manual_seed(0)
    given, upstream = (
        (torch.randn(2, 9, 64, requires_grad=True), torch.randn(8, 64, requires_grad=True)),
        torch.randn(2, 9, 8),
    )
    with rough_layers():
        ours, exact = linear(*given, None), functional.linear(*given)
    found, wanted = ((output, *torch.autograd.grad(output, given, upstream)) for output in (ours, exact))
    errors = [((one - other).norm() / other.norm()).item() for one, other in zip(found, wanted, strict=True)]
    assert all(1e-4 < error < 1e-2 if has_bf16 else error < 1e-6 for error in errors)
    torch.testing.assert_close(linear(*given, None), exact)


@torch.no_grad()
def test_training_fits_inputs_of_any_size_and_keeps_the_zeros():
    torch.manual_seed(0)
    x = torch.randn(200, 32) * torch.logspace(-1, 3, 32)
    x[:, 5] = 0
    best = torch.randn(8, 32) * (torch.rand(8, 32) < 0.5) / torch.logspace(-1, 3, 32)
    slot = Slot("layer", 32, 8, 0, biased=False, transposed=False)
    slot.values = best * (1 + 0.2 * torch.randn(8, 32))
    before, wanted = slot(x), x @ best.t()
    with training([slot], lambda: slot(x), 0.04, 0.7) as optimizer, torch.enable_grad():
        torch.testing.assert_close(slot(x), before)
        for step in range(100):
            optimizer.step((slot(x) - wanted).square().mean(), step / 100)
    assert (slot(x) - wanted).norm() < 0.1 * (before - wanted).norm()
    assert torch.equal(slot.matrix == 0, best == 0)
