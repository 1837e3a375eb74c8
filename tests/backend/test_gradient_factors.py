"""The factors of compressed gradients: their form on the wire, and their sizes."""

import pytest
import torch

from pytorch_mpi import settings
from pytorch_mpi.torch.gradients import sizes
from pytorch_mpi.torch.gradients.packing import pack, unpack


def rows_of_all_sizes(seed, count, width):
    source = torch.Generator().manual_seed(seed)
    magnitudes = 10 ** (24 * torch.rand(count, 1, generator=source) - 14)
    return magnitudes * torch.randn(count, width, generator=source)


@pytest.mark.parametrize("seed", range(5))
def test_a_row_takes_half_a_byte_for_a_value_and_loses_at_most_a_tenth_of_its_largest(seed):
    rows = rows_of_all_sizes(seed, 500, 2 + 10 * seed)
    packed = pack(rows)
    assert packed.nbytes == rows.numel() // 2 + len(rows)
    assert ((unpack(packed) - rows).abs() <= 0.1001 * rows.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("width", [2, 32, 1024])
def test_the_product_of_two_factors_has_no_rounding(width):
    left, right = (unpack(pack(rows_of_all_sizes(seed, 300, width))) for seed in (0, 1))
    assert torch.equal(left.bfloat16().float(), left)
    assert torch.equal((left @ right.T).double(), left.double() @ right.double().T)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan, -torch.nan, 1e30])
def test_an_overflow_spoils_its_own_row_and_zeros_stay(value):
    rows = torch.zeros(3, 64)
    rows[1, 40] = value
    unpacked = unpack(pack(rows))
    assert unpacked[1].isnan().all()
    assert not unpacked[::2].any()


@pytest.mark.parametrize(
    ("shape", "matrix"),
    [((512, 256, 3, 3), (512, 2304)), ((1, 197, 768), (197, 768)), ((8, 512, 4096), (4096, 4096))],
)
def test_a_tensor_is_read_as_its_squarest_matrix(shape, matrix):
    assert sizes.as_matrix(torch.empty(shape, device="meta")) == matrix


@pytest.mark.parametrize(("width", "ratio"), [(64, 20), (128, 20), (256, 20), (768, 64)])
def test_a_transformer_of_any_width_shrinks_enough(width, ratio):
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, device="meta")
    weights = list(layer.parameters())
    chosen = sizes.choose_width(weights)
    sent = sum(sizes.sent_bytes(each, chosen) for each in weights)
    assert sum(each.nbytes for each in weights) >= ratio * sent


@pytest.mark.parametrize(
    ("name", "value"),
    [("PYTORCH_MPI_GRADIENTS", "yes"), *(("PYTORCH_MPI_GRADIENT_RANK", v) for v in ("0", "4.5"))],
)
def test_a_bad_setting_is_named_with_its_remedy(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} is '{value}'. Set it to "):
        settings.read()
