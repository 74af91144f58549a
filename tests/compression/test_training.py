import torch
from torch.nn import functional

from ovbench.compression.train.training import logit_loss, training
from ovbench.models.slots import Slot


def test_logit_loss_and_its_gradient_are_pytorchs_kl_divergence():
    torch.manual_seed(0)
    logits, target = torch.randn(1, 7, 50, requires_grad=True), 3 * torch.randn(1, 7, 50)
    ours = logit_loss(logits, target)
    theirs = functional.kl_div(logits[0].log_softmax(-1), target[0].softmax(-1), reduction="batchmean")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(2 * loss, logits)[0] for loss in (ours, theirs)))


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
