import torch

from monai_bundle.networks.ensemble import compute_noise_moments


def test_noise_moments_in_closed_form_match_monte_carlo():
    logit, sigma = torch.meshgrid(torch.linspace(-6, 6, 13), torch.linspace(0, 5, 6), indexing="ij")
    samples = torch.sigmoid(logit + sigma * torch.randn(20_000, 1, 1, generator=torch.Generator().manual_seed(0)))
    mean, variance = compute_noise_moments(logit, sigma, torch.tensor(1.0), torch.tensor(0.0))
    torch.testing.assert_close(mean, samples.mean(0), atol=0.02, rtol=0)
    torch.testing.assert_close(variance, samples.var(0), atol=0.015, rtol=0)
