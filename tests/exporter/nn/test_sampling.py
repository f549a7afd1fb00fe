import torch

from exporter.nn.sampling import draw


def test_drawn_tokens_follow_their_chances():
    chances = torch.zeros(300)
    chances[[3, 130, 299]] = torch.tensor([0.5, 0.3, 0.2])
    drawn = draw(chances.expand(20000, -1), torch.Generator().manual_seed(0))
    assert torch.allclose(drawn.bincount() / 20000, chances, atol=0.015)
