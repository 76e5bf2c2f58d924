import copy

import pytest
import torch
from torch import nn

from ironmargin.errors import InputError
from ironmargin.training.muon import Muon, orthogonalise


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def descend(weight, optimiser, seeds):
    for seed in seeds:
        weight.grad = torch.empty_like(weight).copy_(normal(*weight.shape, seed=seed))
        optimiser.step()


@pytest.mark.parametrize("shape", [(16, 80), (80, 16)])
def test_singular_vectors_are_kept_and_singular_values_go_near_one(shape):
    matrix = 1e-4 * normal(*shape)
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    core = u.T @ orthogonalise(matrix).float() @ v.T
    assert ((core.diag() > 0.6) & (core.diag() < 1.25)).all()
    assert (core - core.diag().diag()).abs().max() < 0.05


@pytest.mark.parametrize("shape", [(16, 80), (80, 16)])
def test_matrices_move_as_under_torchs_own(shape):
    start = normal(*shape, seed=9)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    descend(ours, Muon([ours], lr=0.1, momentum=0.9, weight_decay=0.05), range(3))
    descend(theirs, torch.optim.Muon([theirs], lr=0.1, momentum=0.9, weight_decay=0.05, ns_steps=4), range(3))
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()


@pytest.mark.parametrize("rank", [1, 8, 64])
def test_a_wide_matrix_gets_the_plain_iterations_answer_in_float32(rank):
    matrix = normal(64, rank) * torch.logspace(0, -5, rank) @ normal(rank, 600, seed=1)
    plain = orthogonalise(matrix.double()[None], allow_bfloat16=False)[0]
    assert (orthogonalise(matrix, allow_bfloat16=False) - plain).norm() < 2e-4 * plain.norm()


def test_a_resumed_run_is_identical_in_either_memory_layout():
    whole = nn.Parameter(normal(8, 4, 3, 3).contiguous(memory_format=torch.channels_last))
    optimiser = Muon([whole])
    descend(whole, optimiser, [1, 2])
    resumed = nn.Parameter(whole.detach().contiguous())
    other = Muon([resumed])
    other.load_state_dict(copy.deepcopy(optimiser.state_dict()))
    descend(whole, optimiser, [3])
    descend(resumed, other, [3])
    assert torch.equal(whole, resumed)


def test_a_zero_gradient_only_decays():
    weight = nn.Parameter(torch.ones(3, 5))
    weight.grad = torch.zeros(3, 5)
    Muon([weight], lr=0.1, weight_decay=0.5).step()
    torch.testing.assert_close(weight.detach(), torch.full((3, 5), 0.95))


def test_a_bias_is_refused():
    with pytest.raises(InputError, match="biases"):
        Muon(nn.Linear(2, 2).parameters())
