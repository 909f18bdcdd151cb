"""Rule 6: a loss never goes dead."""

import pytest
import torch

import safeops as so


@pytest.mark.specs(where=lambda spec: spec.wrong)
def test_the_gradient_points_back(spec, dtype, path, device):
    for case in spec.wrong(dtype):
        gradient = spec.evaluate(*spec.materialise(case, dtype, device))[1][0].cpu()
        assert (gradient.sign() == torch.tensor(case.signs)).all(), (case, gradient)


def test_a_prediction_that_starts_negative_learns(path, device):
    prediction = torch.full((4,), -1.0, device=device, requires_grad=True)
    target = torch.tensor([0.25, 0.5, 1.0, 2.0], device=device)
    optimizer = torch.optim.Adam([prediction], lr=0.05)
    for _ in range(400):
        optimizer.zero_grad()
        so.sqrt_diff_loss(prediction, target, max_slope=5).backward()
        optimizer.step()
    torch.testing.assert_close(prediction.detach(), target, rtol=0.01, atol=0)
