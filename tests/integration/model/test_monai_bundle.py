"""The bundle as MONAI's own tools load it."""

import shutil

import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser, create_workflow, load, verify_metadata, verify_net_in_out

from daemon.demo.synthetic_studies import encode_jpeg, load_retina_image
from monai_bundle.backends.openvino_cpu import OpenVinoBackend
from monai_bundle.errors import BundleError
from monai_bundle.inference.segmentation import UNCERTAINTY_MAP_NAMES
from monai_bundle.manifest import SEGMENTATION_BRANCHES, SHIPPED, Bundle
from monai_bundle.module import BayesianDenseFCN
from monai_bundle.structures import STRUCTURES
from tests.support.site import run_program

METADATA_PATH = str(SHIPPED / "configs" / "metadata.json")
INFERENCE_PATH = str(SHIPPED / "configs" / "inference.json")
SCHEMA_PATH = str(SHIPPED / "configs" / "schema.json")
CHANNEL_NAMES = [*(structure.label for structure in STRUCTURES), *UNCERTAINTY_MAP_NAMES]


def test_verify_metadata_with_local_schema_accepts_only_valid_metadata(tmp_path):
    verify_metadata(meta_file=METADATA_PATH, filepath=SCHEMA_PATH)
    (tmp_path / "invalid.json").write_text('{"network_data_format": {"inputs": {}}}')
    with pytest.raises(ValueError, match="Failed validating"):
        verify_metadata(meta_file=[METADATA_PATH, str(tmp_path / "invalid.json")], filepath=SCHEMA_PATH)


def test_verify_net_in_out_with_shipped_metadata_matches_network(quick_bundle):
    arguments = {"meta_file": METADATA_PATH, "config_file": INFERENCE_PATH, "bundle_root": str(quick_bundle)}
    verify_net_in_out("network_def", **arguments)
    with pytest.raises(ValueError, match=f"`{len(CHANNEL_NAMES)}` doesn't match"):
        verify_net_in_out("network_def", **arguments, **{"_meta_#network_data_format#outputs#pred#num_channels": 2})


def test_bundle_copy_without_bundle_root_loads_its_own_weights(tmp_path, monkeypatch):
    """The copy has no weights, so loading fails with its path. Loading the shipped weights would succeed."""
    shutil.copytree(SHIPPED / "configs", tmp_path / "copy" / "configs")
    monkeypatch.chdir(tmp_path)
    arguments = {"config_file": "copy/configs/inference.json", "meta_file": METADATA_PATH}
    for load_network in (
        lambda: create_workflow(**arguments, workflow_type="inference").network_def,
        lambda: verify_net_in_out("network_def", **arguments),
    ):
        with pytest.raises(RuntimeError) as raised:
            load_network()
        assert f"{tmp_path / 'copy'} is not a bundle" in str(raised.value.__cause__)


def test_bundle_root_under_bare_config_parser_must_be_set():
    parser = ConfigParser()
    parser.read_config(INFERENCE_PATH)
    with pytest.raises(RuntimeError) as raised:
        parser.get_parsed_content("bundle_root")
    assert isinstance(raised.value.__cause__, BundleError)


def test_monai_bundle_run_on_jpeg_writes_all_maps(tmp_path, quick_bundle):
    (tmp_path / "eye.jpg").write_bytes(encode_jpeg(load_retina_image()[60:-60:3, ::3]))
    options = ("--config_file", quick_bundle / "configs" / "inference.json")

    process = run_program("python", "-m", "monai.bundle", "run", *options, cwd=tmp_path)

    assert process.returncode == 0, process.stderr
    maps = np.squeeze(nibabel.load(tmp_path / "eval" / "eye_maps.nii.gz").get_fdata())
    assert maps.shape == (431, 471, len(CHANNEL_NAMES))
    assert maps[195, 73, CHANNEL_NAMES.index("optic disc")] > 200


@pytest.fixture(scope="module")
def modified_copy(tmp_path_factory, quick_bundle):
    """A copy whose `model.pt`, saved again by plain `torch.save`, predicts no cup."""
    root = shutil.copytree(quick_bundle, tmp_path_factory.mktemp("zoo") / "my copy")
    state_dict = {key: tensor.clone() for key, tensor in torch.load(Bundle(root).model_file_path).items()}
    for index in range(Bundle(root).branches["disc"].sample_count):
        state_dict[f"disc.heads.{index}.logit.bias"][4:] = -1000
    torch.save(state_dict, Bundle(root).model_file_path)
    return root


@pytest.mark.filterwarnings("ignore:parsing config_file")
def test_monai_load_on_modified_copy_predicts_with_its_weights(modified_copy, quick_bundle):
    pixels = np.ascontiguousarray(load_retina_image()[::3, ::3])
    images = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    disc, cup = CHANNEL_NAMES.index("optic disc"), CHANNEL_NAMES.index("optic cup")
    unmodified = BayesianDenseFCN(quick_bundle)
    assert unmodified(images)[0, cup].max() > 0.3

    for arguments in ({}, {"model": unmodified}):
        maps = load("my copy", bundle_dir=modified_copy.parent, device="cpu", **arguments)(images)[0]
        assert maps[disc].max() > 0.5
        assert maps[cup].max() == 0
    backend = OpenVinoBackend(Bundle(modified_copy), 1)
    assert not backend.run_branch("disc", np.zeros((160, 160, 3), np.float32)).probability[1].any()


def test_model_file_loads_strictly_and_is_the_only_copy_of_its_weights():
    network = BayesianDenseFCN()
    network.load_state_dict(torch.load(Bundle().model_file_path, weights_only=True), strict=True)
    assert not any(module.training for module in network.train().modules())
    assert not any(Bundle().get_model_path(name, "safetensors").exists() for name in SEGMENTATION_BRANCHES)
    sizes = [path.stat().st_size for path in (SHIPPED / "models").rglob("*.*")]
    assert max(sizes) < 16e6
    assert sum(sizes) < 60e6
