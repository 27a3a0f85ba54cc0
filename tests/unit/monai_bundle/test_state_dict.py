import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from monai_bundle.manifest import SEGMENTATION_BRANCHES, Bundle
from monai_bundle.state_dict import read_state_dict
from training.posttraining.model_file import write_model_file


def test_read_state_dict_with_strided_views_equals_torch_load(tmp_path):
    values = torch.arange(48.0).view(2, 3, 4, 2)
    tensors = {
        "channels_last": values.contiguous(memory_format=torch.channels_last).half(),
        "slice": values[1, :, 1:3],
        "count": torch.tensor(7),
    }
    torch.save({f"a.{key}": tensor for key, tensor in tensors.items()} | {"b.other": values}, tmp_path / "model.pt")

    arrays = read_state_dict(tmp_path / "model.pt", "a.")

    assert arrays.keys() == tensors.keys()
    for key, tensor in tensors.items():
        np.testing.assert_array_equal(arrays[key], tensor.numpy(), strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [(torch.nn.Linear(1, 1), "Linear is not allowed"), ({"model": {"a": torch.ones(1)}}, "not a flat dictionary")],
)
def test_read_state_dict_with_other_object_raises(tmp_path, content, message):
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(ValueError, match=message):
        read_state_dict(tmp_path / "model.pt", "")


def test_read_state_dict_with_flipped_bit_raises(tmp_path):
    path = tmp_path / "model.pt"
    torch.save({"a": torch.full((8,), 1.5)}, path)
    path.write_bytes(path.read_bytes().replace(np.float32(1.5).tobytes(), np.float32(1.75).tobytes(), 1))
    with pytest.raises(ValueError, match="CRC"):
        read_state_dict(path, "")


def test_copy_files_over_earlier_format_leaves_only_the_new_weights(tmp_path):
    earlier, converted = Bundle(tmp_path / "earlier"), Bundle(tmp_path / "converted")
    for bundle, value in ((earlier, 1), (converted, 2)):
        (bundle.root / "models").mkdir(parents=True)
        for name in SEGMENTATION_BRANCHES:
            save_file({"weight": np.full((2, 3), value, np.float16)}, bundle.get_model_path(name, "safetensors"))
    write_model_file(converted)
    assert earlier.read_branch_weights("disc")["weight"].tolist() == [[1] * 3] * 2

    converted.copy_files(earlier.root)

    assert [path.name for path in (earlier.root / "models").iterdir()] == ["model.pt"]
    assert earlier.read_branch_weights("disc")["weight"].tolist() == [[2] * 3] * 2
    assert "find_bundle_root" in (earlier.root / "configs" / "inference.json").read_text()
